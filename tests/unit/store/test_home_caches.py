import pytest
from support.pulls import read_files

from ttmodel.store.caches import CompileCache
from ttmodel.store.home_caches import migrate_home_caches

HOME_FILES = {"home/.triton/cache/HASH/add.cubin": b"triton", "home/.nv/ComputeCache/index": b"cuda"}


@pytest.fixture
def cache(tmp_path):
    cache = CompileCache(tmp_path / "key")
    for name, data in HOME_FILES.items():
        path = cache.directory / name
        path.parent.mkdir(parents=True)
        path.write_bytes(data)
    (cache.directory / "cache").mkdir()
    return cache


def test_files_are_migrated_to_the_compile_cache_and_stay_in_home(cache):
    migrate_home_caches(cache, "http-server")
    assert read_files(cache.directory / "cache") == {"triton/HASH/add.cubin": b"triton", "cuda/index": b"cuda"}
    assert HOME_FILES.items() <= read_files(cache.directory).items()


def test_a_cleared_cache_stays_cold(cache):
    migrate_home_caches(cache, "http-server")
    cache.clear()
    migrate_home_caches(cache, "http-server")
    assert not (cache.directory / "cache").exists()


def test_no_symlink_of_the_container_is_followed(cache, tmp_path):
    (cache.directory / "home/.triton").rename(tmp_path / "private")
    (cache.directory / "home/.triton").symlink_to(tmp_path / "private")
    (tmp_path / "outside").mkdir()
    (cache.directory / "cache/cuda").symlink_to(tmp_path / "outside")
    migrate_home_caches(cache, "http-server")
    assert read_files(cache.directory / "cache") == {"cuda/index": b"cuda"}
    assert not list((tmp_path / "outside").iterdir())
