from pathlib import Path

import pytest

from ttmodel.errors import StorageError
from ttmodel.manifest.file import File
from ttmodel.manifest.pins import PinnedWeights
from ttmodel.weights.cache import WeightsCache
from ttmodel.weights.view import plan_view, write_view

FILE = File.from_bytes("shards/a.bin", b"data")
PIN = PinnedWeights("lab/tiny", "model", "1" * 40, (FILE,))


@pytest.fixture
def cache(tmp_path):
    cache = WeightsCache(tmp_path / "hub")
    cache.get_blob_path(PIN, FILE).parent.mkdir(parents=True)
    cache.get_blob_path(PIN, FILE).write_bytes(b"data")
    cache.link(PIN, FILE)
    return cache


def move_and_link(path, destination):
    destination.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(path.rename(destination))


@pytest.mark.parametrize("layout", ["plain", "cache-wide store", "symlinked blobs", "symlinked repo", "no links"])
def test_each_file_resolves_through_the_mounts_alone(cache, tmp_path, layout):
    blob = cache.get_blob_path(PIN, FILE)
    match layout:
        case "cache-wide store":
            move_and_link(blob, cache.root / "blobs/ab/cdef")
        case "symlinked blobs":
            move_and_link(blob.parent, tmp_path / "disk")
        case "symlinked repo":
            move_and_link(blob.parents[1], tmp_path / "disk")
        case "no links":
            blob.replace(cache.get_snapshot_path(PIN) / FILE.path)
    view = plan_view(cache, [PIN], [None])
    [target] = map(Path, view.links.values())
    [resolved_path] = [
        host_path / target.relative_to(mount_point)
        for mount_point, host_path in view.mounts.items()
        if target.is_relative_to(mount_point)
    ]
    assert not resolved_path.is_symlink()
    assert resolved_path.read_bytes() == b"data"


def test_a_link_out_of_the_cache_is_not_mounted(cache, tmp_path):
    move_and_link(cache.get_blob_path(PIN, FILE), tmp_path / "private/key")
    with pytest.raises(StorageError, match="outside the repo's place"):
        plan_view(cache, [PIN], [None])


@pytest.mark.parametrize(
    "link_path", ["hub", f"hub/{PIN.cache_directory_name}/refs", f"hub/{PIN.cache_directory_name}/refs/main"]
)
def test_symlink_in_the_container_home_is_replaced_and_not_followed(cache, tmp_path, link_path):
    home = tmp_path / "home"
    outside = tmp_path / "outside"
    outside.mkdir()
    (home / link_path).parent.mkdir(parents=True)
    (home / link_path).symlink_to(outside)
    write_view(home, plan_view(cache, [PIN], ["stable"]))
    refs = {path.name: path.read_text() for path in (home / "hub" / PIN.cache_directory_name / "refs").iterdir()}
    assert refs == {"main": PIN.commit, "stable": PIN.commit}
    assert not list(outside.iterdir())


def test_snapshot_without_a_listing_reports_missing_indexed_shards(cache):
    index = '{"weight_map": {"x": "a.bin", "y": "b.bin"}}'
    (cache.get_snapshot_path(PIN) / "shards/model.index.json").write_text(index)
    assert cache.find_missing_without_listing(PIN) == ["shards/b.bin"]
