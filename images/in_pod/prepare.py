"""The init container, which prepares the volume and the pod's HF_HOME for the server."""

from __future__ import annotations

import fcntl
from itertools import chain
from pathlib import Path
from typing import Any
from urllib.parse import quote

from downloads import RemoteFile
from files import VolumeFile, get_blob_path, install_files
from filesystem import acquire_lock
from http_client import resolve_url
from listings import list_repo_files
from published_caches import install_published_cache
from reporting import HelperError, log_message
from startup import StartupState
from versions import register_version

PLAN_FORMAT = 2


def prepare_pod(plan: dict[str, Any], volume: Path, hf_home: Path) -> None:
    if plan["format"] > PLAN_FORMAT:
        raise HelperError(f"the plan has format {plan['format']}, and this helper reads {PLAN_FORMAT}. Export again")
    create_directories(volume, ["state", "hub"])
    required_files, optional_files_by_repo = collect_files(plan, volume, hf_home)
    if plan["format"] == 1:  # It names no deployment, so no version can be recorded.
        create_directories(volume, plan["folders"])
        install_plan_files(required_files, optional_files_by_repo, volume)
        return
    digests = {file.remote.digest for file in chain(required_files, *optional_files_by_repo.values())}
    register_version(plan, volume, digests)
    create_directories(volume, plan["folders"])
    with acquire_lock(StartupState(volume / plan["cache"] / "boot").usage_lock, fcntl.LOCK_SH):
        install_plan_files(required_files, optional_files_by_repo, volume)
        install_published_cache(plan, volume)


def create_directories(volume: Path, directories: list[str]) -> None:
    for directory in directories:
        (volume / directory).mkdir(parents=True, exist_ok=True)


def collect_files(
    plan: dict[str, Any], volume: Path, hf_home: Path
) -> tuple[list[VolumeFile], dict[str, list[VolumeFile]]]:
    """Link the snapshots into `hf_home`, and return the required files and the files of each optional repo."""
    required_files = []
    for entry in plan["side_files"]:
        remote = RemoteFile(entry["size"], entry["digest"], [resolve_url(url) for url in entry["urls"]])
        required_files.append(locate_file(plan, volume, entry["place"], remote))
    optional_files_by_repo = {}
    for repo in plan["weights"]:
        if not repo.get("optional"):
            required_files += link_snapshot(plan, repo, volume, hf_home)
            continue
        try:
            files = link_snapshot(plan, repo, volume, hf_home)
        except (HelperError, OSError) as error:
            warn_missing_repo(repo["folder"], error)
        else:
            optional_files_by_repo.setdefault(repo["folder"], []).extend(files)
    return required_files, optional_files_by_repo


def install_plan_files(
    required_files: list[VolumeFile], optional_files_by_repo: dict[str, list[VolumeFile]], volume: Path
) -> None:
    install_files(required_files, volume)
    log_message(f"all {len(required_files)} files are in place")
    for repo_name, files in optional_files_by_repo.items():
        try:
            install_files(files, volume)
        except (HelperError, OSError) as error:
            warn_missing_repo(repo_name, error)


def warn_missing_repo(repo_name: str, error: Exception) -> None:
    log_message(f"warning: the server starts without {repo_name}: {error}")


def locate_file(plan: dict[str, Any], volume: Path, location: str | Path, remote: RemoteFile) -> VolumeFile:
    """Return where `remote` is stored. Format 1 uses `location`; later formats only look for a copy there."""
    path = volume / location if plan["format"] == 1 else get_blob_path(volume, remote.digest)
    return VolumeFile(path, remote, copy_path=volume / location)


def link_snapshot(plan: dict[str, Any], repo: dict[str, Any], volume: Path, hf_home: Path) -> list[VolumeFile]:
    """Link the snapshot of `repo` into `hf_home`, and return its files."""
    snapshot = Path("hub", repo["folder"], "snapshots", repo["commit"])
    files = []
    for path, size, digest in list_repo_files(repo, volume / "state"):
        url = repo["blobs"] + digest if "blobs" in repo else repo["url"] + quote(path)
        file = locate_file(plan, volume, snapshot / path, RemoteFile(size, digest, [resolve_url(url)]))
        files.append(file)
        link_path = hf_home / snapshot / path
        prepare_destination(link_path)
        link_path.symlink_to(plan["mounted_at"] / file.path.relative_to(volume / "hub"))
    for ref_name in repo["refs"]:
        ref_path = hf_home / "hub" / repo["folder"] / "refs" / ref_name
        prepare_destination(ref_path)
        ref_path.write_text(repo["commit"])
    return files


def prepare_destination(path: Path) -> None:
    """Create the parent of `path`, and remove `path`. It may exist, because HF_HOME survives a restart of the node."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
