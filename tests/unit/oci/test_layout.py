import io
import json
import tarfile

import pytest

from ttmodel.errors import Error
from ttmodel.manifest.file import compute_digest
from ttmodel.oci.archive import create_load_archive
from ttmodel.oci.layout import find_image


class Layout:
    def __init__(self):
        self.blobs = {}

    def add_blob(self, value, **extra_fields):
        data = value if isinstance(value, bytes) else json.dumps(value).encode()
        self.blobs[compute_digest(data)] = data
        return {"mediaType": "any", "digest": compute_digest(data), "size": len(data), **extra_fields}

    def add_image(self, architecture="amd64", layers=(b"one", b"two" * 512), **extra_fields):
        rootfs = {"diff_ids": [compute_digest(layer) for layer in layers]}
        config = self.add_blob({"os": "linux", "architecture": architecture, "rootfs": rootfs})
        return self.add_blob({"config": config, "layers": [self.add_blob(layer, **extra_fields) for layer in layers]})

    def find(self, *entries):
        index = json.dumps({"manifests": entries}).encode()
        return find_image(index, lambda blob: self.blobs[blob.digest], "x86_64", None)


def test_the_image_for_this_machine_is_found_in_a_nested_index():
    layout = Layout()
    native_image = layout.add_image()
    nested = layout.add_blob({"manifests": [layout.add_image("arm64"), native_image]})
    image, digests = layout.find(nested)
    assert digests == {nested["digest"], native_image["digest"], image.config.digest}


@pytest.mark.parametrize(
    ("make_entry", "expected_message"),
    [
        (lambda layout: layout.add_image("arm64"), "is for linux/arm64"),
        (lambda layout: layout.add_image() | {"digest": "sha256:../../etc/passwd"}, "not a sha256 digest"),
        (lambda layout: layout.add_image() | {"size": 1}, "does not match its checksum"),
        (lambda layout: layout.add_image() | {"size": 10**9}, "larger than 1 MB"),
        (lambda layout: layout.add_image(urls=["https://example.com/layer"]), "points at a URL"),
        (lambda layout: layout.add_blob({"manifests": [layout.add_image()] * 20}), "more than 16"),
        (lambda layout: layout.add_blob([]), "no valid `config`"),
    ],
)
def test_invalid_layout_is_rejected(make_entry, expected_message):
    layout = Layout()
    with pytest.raises(Error, match=expected_message):
        layout.find(make_entry(layout))


def test_archive_omits_known_layers_and_tags_and_ends_with_indexes(tmp_path):
    layout = Layout()
    image, _ = layout.find(layout.add_image())
    for digest, data in layout.blobs.items():
        (tmp_path / digest).write_bytes(data)
    blocks = list(create_load_archive(image, lambda blob: tmp_path / blob.digest, known_layers=1))
    assert all(blocks)
    with tarfile.open(fileobj=io.BytesIO(b"".join(blocks))) as archive:
        blob_paths = [blob.layout_path for blob in (image.layers[1], image.config, image.manifest)]
        assert archive.getnames() == [*blob_paths, "oci-layout", "index.json", "manifest.json"]
        assert archive.extractfile(blob_paths[0]).read() == b"two" * 512
        assert json.load(archive.extractfile("manifest.json"))[0]["RepoTags"] == []
