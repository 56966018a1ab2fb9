import hashlib
import json

import pytest
from support.images import SHAPES, write_image


@pytest.mark.parametrize("shape", SHAPES)
def test_a_layout_is_content_addressed_and_reproducible(tmp_path, shape):
    image, same, other = (
        write_image(tmp_path / directory, "tiny", shape=shape, layers=[{"/data": b"x"}], identity=identity)
        for directory, identity in [("a", "one"), ("b", "one"), ("c", None)]
    )
    assert image.digest == same.digest != other.digest
    assert all(hashlib.sha256(blob.read_bytes()).hexdigest() == blob.name for blob in image.directory.glob("blobs/*/*"))
    assert (image.layers == image.diff_ids) == (shape == "classic")
    assert (image.directory / "manifest.json").exists() == (shape != "skopeo")
    (entry,) = json.loads((image.directory / "index.json").read_text())["manifests"]
    assert entry["digest"] == (image.digest if shape == "containerd" else image.manifest_digest)


@pytest.mark.parametrize("shape", ["classic", "containerd"])
def test_the_engine_loads_and_runs_the_image(cli, shape):
    image = cli.stage(shape=shape).image
    image.load(cli.engine)
    assert cli.engine.containers.run(image.tag, ["-r", "all"], entrypoint="tt-smi") == b"tt-smi -r all\n"
