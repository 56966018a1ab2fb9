import contextlib
import io
import tarfile

import pytest
from support.hub import collect_files
from support.images import write_image

from ttmodel.builder.layer_cache import LayerCache
from ttmodel.utils.filesystem import remove_tree


@pytest.fixture
def saved_streams():
    return []


@pytest.fixture
def build(tmp_path, saved_streams):
    """Return a function that exports one image like a build, and returns {path: bytes} of its layers."""
    image_directory = write_image(tmp_path / "saved", "tiny", shape="classic").directory
    cache = LayerCache(tmp_path / "cache", tmp_path / "staged")

    def save_image():
        stream = io.BytesIO()
        saved_streams.append(stream)
        with tarfile.open(fileobj=stream, mode="w") as archive:
            archive.add(image_directory, ".")
        stream.seek(0)
        return contextlib.closing(stream)

    def export_layers(image_id="first", succeeds=True):
        cache.export(image_id, save_image, tmp_path / "new")
        layers = {name: path.read_bytes() for name, path in collect_files(tmp_path / "new").items()}
        if succeeds:
            cache.release()
            remove_tree(tmp_path / "staged")
            (tmp_path / "new").rename(tmp_path / "staged")
        remove_tree(tmp_path / "new")
        return layers

    return export_layers


def test_an_image_is_saved_only_once_even_after_a_failure(build, saved_streams, tmp_path):
    assert build(succeeds=False) == build() == build()
    assert len(saved_streams) == 1
    assert list(collect_files(tmp_path / "cache")) == ["image.json"]
    build("second")
    assert len(saved_streams) == 2


def test_a_corrupt_blob_or_record_is_recreated(build, tmp_path):
    layers = build()
    blob = tmp_path / "staged" / min(layers)
    blob.write_bytes(bytes(blob.stat().st_size))
    assert build() == layers
    (tmp_path / "cache/image.json").write_text("[")
    assert build() == layers
