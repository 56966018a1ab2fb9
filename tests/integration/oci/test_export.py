import gzip
import io
import json
import os
import platform
import random
import tarfile
import tracemalloc
import zlib
from pathlib import PurePosixPath

import pytest
from support.images import write_image

from ttmodel.errors import Error
from ttmodel.manifest.file import compute_digest
from ttmodel.oci.export import read_saved_image, write_layout
from ttmodel.oci.layers import BLOCK_SIZE, compress_blocks, create_directory_layer
from ttmodel.oci.layout import find_image


def create_tar(files):
    """Return a tar archive of `files`. A `str` value is the target of a symbolic link."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, str):
                member.type = tarfile.SYMTYPE
                member.linkname = content
                archive.addfile(member)
            else:
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def read_directory(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_and_verify_layout(directory):
    files = read_directory(directory)
    image, _ = find_image(files["index.json"], lambda blob: files[blob.layout_path], platform.machine(), None)
    assert set(files) == {"index.json", "manifest.json", "oci-layout", *(blob.layout_path for blob in image.blobs)}
    assert all(compute_digest(files[blob.layout_path]) == blob.digest for blob in image.blobs)
    assert tuple(compute_digest(gzip.decompress(files[layer.layout_path])) for layer in image.layers) == image.diff_ids
    return image


def export_layout(saved, directory):
    return write_layout(read_saved_image(saved, directory), directory, lambda image: "tt-model/tiny:built")


def make_legacy_archive(layers):
    config = json.dumps({"rootfs": {"diff_ids": [compute_digest(layer) for layer in layers]}}).encode()
    files = {}
    for index, layer in enumerate(layers):
        first = layers.index(layer)
        files[f"{index}/VERSION"] = b"1.0"
        files[f"{index}/layer.tar"] = layer if first == index else f"../{first}/layer.tar"
    manifest_entries = [{"Config": "c.json", "Layers": [f"{index}/layer.tar" for index in range(len(layers))]}]
    return files | {"c.json": config, "manifest.json": json.dumps(manifest_entries).encode()}


def test_an_engine_export_preserves_the_images_layers_and_settings(engine, base_image, tmp_path):
    exported = export_layout(io.BytesIO(b"".join(engine.api.get_image(base_image))), tmp_path / "image")
    image = read_and_verify_layout(tmp_path / "image")
    assert image == exported
    assert list(image.diff_ids) == engine.api.inspect_image(base_image)["RootFS"]["Layers"]
    assert list(image.env) == engine.api.inspect_image(base_image)["Config"]["Env"]


def test_both_of_dockers_stores_give_the_same_bytes(tmp_path):
    for shape in ("classic", "containerd"):
        saved = write_image(tmp_path / shape, "tiny", shape=shape, identity="same")
        export_layout(io.BytesIO(create_tar(read_directory(saved.directory))), tmp_path / f"from-{shape}")
        assert read_and_verify_layout(tmp_path / f"from-{shape}").diff_ids == saved.diff_ids
    assert read_directory(tmp_path / "from-classic") == read_directory(tmp_path / "from-containerd")


def test_a_duplicate_layer_is_stored_once(tmp_path):
    empty = bytes(1024)
    json_like_layer = create_tar({"{a": b"{}"})
    exported = export_layout(
        io.BytesIO(create_tar(make_legacy_archive([empty, json_like_layer, empty]))), tmp_path / "image"
    )
    files = read_directory(tmp_path / "image")
    layers = json.loads(files["blobs/sha256/" + exported.manifest.digest[7:]])["layers"]
    assert [gzip.decompress(files["blobs/sha256/" + layer["digest"][7:]]) for layer in layers] == [
        empty,
        json_like_layer,
        empty,
    ]
    assert len(files) == 7


@pytest.mark.parametrize("encode_layer", [bytes, gzip.compress])
def test_a_known_layer_is_not_compressed_again(tmp_path, encode_layer):
    old = create_tar({"a": b"1"})
    new = create_tar({"a": b"2"})
    known = read_saved_image(io.BytesIO(create_tar(make_legacy_archive([old]))), tmp_path).layers
    (tmp_path / known[0].blob.layout_path).unlink()
    files = make_legacy_archive([old, new]) | {"0/layer.tar": encode_layer(old), "1/layer.tar": encode_layer(new)}
    layers = read_saved_image(io.BytesIO(create_tar(files)), tmp_path, known).layers
    assert layers[0] == known[0]
    assert {name: gzip.decompress(data) for name, data in read_directory(tmp_path).items()} == {
        layers[1].blob.layout_path: new
    }


def test_a_directory_layer_depends_only_on_its_content(tmp_path):
    layers = []
    for copy, names in enumerate([["grüß.py", "a" * 200], ["a" * 200, "grüß.py"]]):
        directory = tmp_path / str(copy)
        directory.mkdir()
        for name in names:
            (directory / name).write_text(name)
            (directory / name).chmod(0o600 | 0o060 * copy)
            os.utime(directory / name, (copy, copy))
        layers.append(create_directory_layer(directory, PurePosixPath("/opt/m"), 1000, tmp_path / "image"))
    assert layers[0] == layers[1]
    with tarfile.open(tmp_path / "image" / layers[0].blob.layout_path) as layer:
        assert [(member.name, member.uid, member.mode) for member in layer] == [
            ("opt", 0, 0o755),
            ("opt/m", 1000, 0o755),
            ("opt/m/" + "a" * 200, 1000, 0o644),
            ("opt/m/grüß.py", 1000, 0o644),
        ]


@pytest.mark.parametrize("count", [0, 1, 7])
def test_gzip_output_is_one_member_for_any_worker_count(count):
    blocks = [random.Random(0).randbytes(5000) * (index + 1) for index in range(count)]
    serial_output, parallel_output = (b"".join(compress_blocks(blocks, workers)) for workers in (1, 8))
    assert serial_output == parallel_output
    inflater = zlib.decompressobj(31)
    assert inflater.decompress(serial_output) == b"".join(blocks)
    assert inflater.eof
    assert not inflater.unused_data


def test_memory_does_not_grow_with_the_layer():
    block = random.Random(0).randbytes(1000) * (BLOCK_SIZE // 1000)
    tracemalloc.start()
    written_bytes = sum(map(len, compress_blocks((block + b"x" for _ in range(100)), 2)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert written_bytes
    assert peak < 16 * BLOCK_SIZE


def test_a_corrupt_export_is_an_error(tmp_path):
    files = make_legacy_archive([create_tar({"a": bytes(100_000)})])
    with pytest.raises(Error, match="is corrupt"):
        export_layout(io.BytesIO(create_tar(files)[:50_000]), tmp_path / "cut")
    with pytest.raises(Error, match="lacks"):
        export_layout(io.BytesIO(create_tar(files | {"0/layer.tar": create_tar({"b": b""})})), tmp_path / "other")
