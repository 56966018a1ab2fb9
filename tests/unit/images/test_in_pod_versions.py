"""How the pod helper prunes a shared volume, and migrates caches of the first release."""

import json

import pytest
from support.pods import commit_pinned_weights
from support.processes import wait_until
from support.pulls import read_files

SHARED_CONTENT = b"in every version"


@pytest.fixture
def deploy(volume, hub):
    """Return a function that runs a version's init container and returns its log.

    Each version has a separate cache and one unique file.
    """

    def deploy_version(version, deployment="chat", **changes):
        weights = commit_pinned_weights(hub, {"common": SHARED_CONTENT, "own": version.encode()})
        volume.plan(deployment, version, weights=(weights,), **changes)
        result = volume.prepare(f"home-{deployment}-{version}").wait()
        assert result.code == 0, str(result)
        return result.err

    return deploy_version


def get_retained_versions(volume):
    """Return the versions whose cache exists, and the versions whose unique file exists."""
    files = set(read_files(volume.directory / "hub/blobs").values())
    assert SHARED_CONTENT in files
    caches = sorted(path.name for path in (volume.directory / "caches").iterdir())
    return " ".join(caches), " ".join(sorted(data.decode() for data in files - {SHARED_CONTENT}))


def test_a_deployment_retains_two_versions_and_downloads_shared_files_once(volume, deploy, hub):
    for version in ("v1", "v2", "v2"):
        deploy(version)
    assert get_retained_versions(volume) == ("v1 v2", "v1 v2")
    assert "freed" in deploy("v3")
    assert get_retained_versions(volume) == ("v2 v3", "v2 v3")
    assert hub.sent_bytes.total() == len(SHARED_CONTENT) + len("v1v2v3")
    assert len(list((volume.directory / "state").glob("*.checked"))) == 3
    deploy("v2")
    deploy("v4")
    assert get_retained_versions(volume) == ("v2 v4", "v2 v4")


def test_a_shared_version_is_freed_when_no_deployment_uses_it(volume, deploy):
    deploy("v1", "other")
    for version in ("v1", "v2", "v3"):
        deploy(version)
    assert get_retained_versions(volume) == ("v1 v2 v3", "v1 v2 v3")
    for version in ("v2", "v3"):
        deploy(version, "other")
    assert get_retained_versions(volume) == ("v2 v3", "v2 v3")


def test_a_version_is_retained_while_a_pod_runs_it(volume, deploy):
    deploy("v1")
    server = volume.start_warm_server()
    for version in ("v2", "v3"):
        deploy(version)
    assert get_retained_versions(volume) == ("v1 v2 v3", "v1 v2 v3")
    server.kill()
    wait_until(lambda: "freed" in deploy("v3"))
    assert get_retained_versions(volume) == ("v2 v3", "v2 v3")


def test_persistent_data_is_retained_and_its_path_is_logged(volume, deploy):
    deploy("v1")
    for name in ("persistent/data/notes", "cache/kernel", "boot/warm"):
        (volume.cache / name).write_text("text")
    (volume.cache / "cache/outside").symlink_to(volume.directory / "hub")
    deploy("v2")
    assert "caches/v1/persistent" in deploy("v3")
    assert read_files(volume.directory / "caches/v1") == {"persistent/data/notes": b"text"}
    assert get_retained_versions(volume) == ("v1 v2 v3", "v2 v3")


DATA_DIRECTORY = "data/package/data"


def test_the_last_started_versions_data_is_migrated_and_survives_later_updates(volume, deploy):
    for version in ("v1", "v2"):
        deploy(version)
        (volume.cache / "persistent/data/notes").write_text(version)
    legacy_directory = volume.cache / "persistent/data"
    assert "is kept in" in deploy("v3", data_directories=(DATA_DIRECTORY,))
    assert read_files(legacy_directory) == {"notes": b"v2"}
    for version in ("v4", "v5"):
        deploy(version, data_directories=(DATA_DIRECTORY,))
    assert read_files(volume.directory / DATA_DIRECTORY) == {"notes": b"v2"}
    assert read_files(volume.directory / "caches/v1") == {"persistent/data/notes": b"v1"}
    assert not (volume.directory / "caches/v2").exists()


def test_data_in_a_cache_of_another_deployment_is_copied(volume, deploy):
    deploy("v1", "other")
    (volume.cache / "persistent/data/notes").write_text("shared")
    deploy("v1", data_directories=(DATA_DIRECTORY,))
    (volume.directory / DATA_DIRECTORY / "private").write_text("new")
    assert read_files(volume.directory / DATA_DIRECTORY) == {"notes": b"shared", "private": b"new"}
    assert read_files(volume.cache / "persistent/data") == {"notes": b"shared"}


def test_triton_kernels_in_the_home_directory_migrate_to_the_cache(volume, deploy):
    deploy("v1")
    (volume.cache / "home/.triton/cache").mkdir(parents=True)
    (volume.cache / "home/.triton/cache/add.cubin").write_text("code")
    deploy("v1")
    assert read_files(volume.cache / "cache") == {"triton/add.cubin": b"code"}


@pytest.mark.parametrize(
    "record", ["{", {"format": 3, "versions": []}, {"format": 1, "versions": [{"cache": "..", "files": []}]}]
)
def test_nothing_is_freed_while_another_record_cannot_be_read(volume, deploy, record):
    deploy("v1")
    (volume.directory / "state/deployments/other.json").write_text(record if record == "{" else json.dumps(record))
    deploy("v2")
    assert "other.json cannot be read" in deploy("v3")
    assert get_retained_versions(volume) == ("v1 v2 v3", "v1 v2 v3")


def write_legacy_cache(volume, key):
    files = {"boot/lock": b"", "boot/warm": b"", "cache/kernel": b"compiled", "persistent/data/notes": b"mine"}
    for name, data in files.items():
        path = volume.directory / "caches" / key / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    return files


@pytest.mark.parametrize("key", ["old", "v1"], ids=["different-key", "same-key"])
def test_a_legacy_cache_is_migrated_and_never_freed(volume, deploy, key):
    files = write_legacy_cache(volume, key)
    deploy("v1", previous_caches=("caches/old",))
    assert files.items() <= read_files(volume.cache).items()
    deploy("v2")
    assert f"caches/{key} stays" in deploy("v3")
    assert files.items() <= read_files(volume.directory / "caches" / key).items()
    assert get_retained_versions(volume) == (f"{key} v2 v3", "v2 v3")


def test_a_policy_enforced_package_ignores_legacy_caches_and_logs_their_data(volume, deploy):
    files = write_legacy_cache(volume, "old")
    assert "caches/old/persistent is not used" in deploy("v1", previous_caches=("caches/old",), policy_enforced=True)
    assert set(read_files(volume.cache)) == {"boot/in-use"}
    assert read_files(volume.directory / "caches/old") == files
