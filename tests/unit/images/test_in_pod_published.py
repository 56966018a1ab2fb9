"""How the pod helper fills a cold compile cache from a published one."""

import io
import tarfile
from dataclasses import replace

import pytest
from support import hosts
from support.hub import UNLIMITED, BitFlip, Status
from support.pulls import compute_sha256, read_files

from ttmodel.host.machine import read_host_info
from ttmodel.manifest.cache_key import CacheKey
from ttmodel.manifest.published_cache import CacheSegment, HardwareInfo, PublishedCache

ANY_HARDWARE = HardwareInfo((), (), ())
KERNEL = {"cache/kernels/one": b"compiled"}
TENSOR = {"tensors/layer": b"converted"}


def make_tar(members, mode):
    """Return a tar archive. Each value of `members` is file content or (tar type, link target)."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.mtime = 1000
            member.mode = 0o4755
            if isinstance(content, bytes):
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
            else:
                member.type, member.linkname = content
                archive.addfile(member)
    return buffer.getvalue()


TENSORS = make_tar(TENSOR, "w")


@pytest.fixture
def publish_caches(volume, hub):
    """Return a function that plans a pod with one published cache for each (members, hardware) pair."""

    def write_plan(*cache_specs):
        repo = hub.ensure_repo("lab/caches")
        caches = []
        for members, hardware in cache_specs:
            archives = make_tar(members, "w:gz"), TENSORS
            repo.commit({f"sha256:{compute_sha256(data)}": data for data in archives})
            segments = [CacheSegment(f"sha256:{compute_sha256(data)}", len(data), 100) for data in archives]
            caches.append(PublishedCache(CacheKey("image", (), "cpu", "cpu"), ("cpu",), hardware, *segments))
        blobs = f"{hub.url}/{repo.id}/resolve/main/"
        volume.plan(weights=(), published_caches=tuple(caches), package_blobs=blobs, link_targets=("/opt",))

    return write_plan


def read_cache_files(volume):
    return {name: data for name, data in read_files(volume.cache).items() if not name.startswith("boot/")}


def run_init_container(volume, **env):
    result = volume.prepare(**env).wait()
    assert result.code == 0, str(result)
    return result.err


def test_one_replica_downloads_the_cache_and_preserves_mtimes_and_links(volume, publish_caches, hub):
    links = {"cache/near": (tarfile.SYMTYPE, "kernels"), "cache/far": (tarfile.SYMTYPE, "/opt/no/such/file")}
    publish_caches((KERNEL | links, ANY_HARDWARE))
    hub.throttle(latency=0.05)
    assert [process.wait().code for process in [volume.prepare(f"home-{index}") for index in range(3)]] == [0, 0, 0]
    assert read_cache_files(volume) == KERNEL | TENSOR
    assert len([request for request in hub.requests if "/resolve/" in request.path]) == 2
    status = (volume.cache / "cache/near/one").stat()
    assert (status.st_mtime, status.st_mode & 0o7100) == (1000, 0o100)
    assert (volume.cache / "cache/far").is_symlink()
    volume.start_warm_server().kill()
    volume.start_server().wait_for("booting")
    assert read_cache_files(volume) == KERNEL | TENSOR


@pytest.mark.parametrize("ready", [True, False], ids=["warm", "being filled"])
def test_a_cache_that_a_server_has_filled_is_not_replaced(volume, publish_caches, hub, ready):
    volume.plan(weights=())
    run_init_container(volume)
    (volume.cache / "cache/own").write_bytes(b"mine")
    if ready:
        volume.start_warm_server().kill()
    else:
        volume.start_server().wait_for("booting")
    publish_caches((KERNEL, ANY_HARDWARE))
    run_init_container(volume)
    assert read_cache_files(volume) == {"cache/own": b"mine"}
    assert not hub.requests


@pytest.mark.parametrize("machine", ["p150", "gaudi2", "nvidia"])
def test_the_cache_that_matches_the_node_hardware_is_selected(volume, publish_caches, tmp_path, machine):
    host = hosts.record_host(tmp_path / "host", machine)
    host.write("/proc/cpuinfo", "processor\t: 0\nflags\t\t: fpu sse2 avx2\n")
    host_info = read_host_info(host.root)
    local_hardware = host_info.get_hardware_info(host_info.nodes)
    assert local_hardware.features
    assert local_hardware.devices
    other_hardware = [replace(local_hardware, **{field: ("other",)}) for field in ("features", "devices", "firmware")]
    publish_caches(*(({"cache/wrong": b""}, hardware) for hardware in other_hardware), (KERNEL, local_hardware))
    log = run_init_container(volume, TT_MODEL_HOST_ROOT=str(host.root))
    assert all(f"{field} other" in log for field in ("processor with", "device", "firmware"))
    assert read_cache_files(volume) == KERNEL | TENSOR


@pytest.mark.parametrize(("pattern", "fault"), [("*", BitFlip(20)), (f"*{compute_sha256(TENSORS)}*", Status(404))])
def test_a_corrupt_or_missing_cache_causes_a_cold_start(volume, publish_caches, hub, pattern, fault):
    publish_caches((KERNEL, ANY_HARDWARE))
    hub.inject_fault(pattern, fault, times=UNLIMITED)
    assert "starts cold" in run_init_container(volume)
    assert read_cache_files(volume) == {}


@pytest.mark.parametrize(
    "members",
    [
        {"cache/../../../../../escaped": b"x"},
        {"persistent/data/planted": b"x"},
        {"cache/up": (tarfile.SYMTYPE, "../..")},
        {"cache/up": (tarfile.SYMTYPE, "/etc")},
        {"cache/here": (tarfile.SYMTYPE, "."), "cache/here/through": b"x"},
        {"cache/hard": (tarfile.LNKTYPE, "cache/kernels/one")},
        {"cache/pipe": (tarfile.FIFOTYPE, "")},
        {"cache/large": bytes(101)},
    ],
    ids=lambda members: list(members)[-1],
)
def test_an_archive_with_an_unsafe_member_leaves_no_files(volume, publish_caches, tmp_path, members):
    publish_caches((KERNEL | members, ANY_HARDWARE))
    assert "starts cold" in run_init_container(volume)
    assert read_cache_files(volume) == {}
    assert not list(tmp_path.rglob("escaped"))


def test_a_failed_startup_clears_the_cache_but_keeps_persistent_data(volume, publish_caches):
    publish_caches((KERNEL, ANY_HARDWARE))
    run_init_container(volume)
    (volume.cache / "persistent/data/notes").write_bytes(b"mine")
    first = volume.start_server()
    first.wait_for("booting")
    assert KERNEL.items() <= read_cache_files(volume).items()
    first.kill()
    second = volume.start_server()
    second.wait_for("booting")
    assert "this one is cold" in second.err
    second.kill()
    run_init_container(volume)
    assert read_cache_files(volume) == {"persistent/data/notes": b"mine"}
