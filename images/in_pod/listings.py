"""The file lists of a plan's weights repos."""

from __future__ import annotations

import base64
import json
import re
import zlib
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

from files import DIGEST_PATTERN
from filesystem import acquire_lock, hash_to_filename, is_safe_relative_path, read_json, write_json
from http_client import call_with_retries, open_url, resolve_url
from reporting import HelperError


def list_repo_files(repo: dict[str, Any], state_directory: Path) -> list[list[Any]]:
    """Return the path, size and digest of each file. The Hub is queried only if `repo` has a `listing` URL."""
    if isinstance(repo["files"], str):
        return json.loads(zlib.decompress(base64.b64decode(repo["files"])))
    if repo["files"] or "listing" not in repo:
        return repo["files"]
    cache_path = state_directory / f"{hash_to_filename(repo)}.json"  # With this, a restart does not need the Hub.
    with acquire_lock(cache_path.with_suffix(".lock")):
        files = read_json(cache_path)
        if not files:
            files = fetch_listing(repo)
            write_json(cache_path, files)
        return files


def fetch_listing(repo: dict[str, Any]) -> list[list[Any]]:
    files = []
    for entry in iter_file_entries(resolve_url(repo["listing"])):
        path = entry["path"]
        digest = get_listed_digest(entry)
        if not is_safe_relative_path(path):
            raise HelperError(f"the Hub lists a file outside its repo: {path!r}")
        if not re.fullmatch(DIGEST_PATTERN, digest):
            raise HelperError(f"the Hub lists {path!r} with an invalid checksum")
        is_allowed = repo["allow"] is None or matches_any_pattern(path, repo["allow"])
        if is_allowed and not matches_any_pattern(path, repo["ignore"]):
            files.append([path, entry["size"], digest])
    if not files:
        raise HelperError(f"no file of {repo['folder']} matches the package's patterns")
    return files


def iter_file_entries(url: str | None) -> Iterator[dict[str, Any]]:
    while url:
        entries, url = call_with_retries(partial(fetch_page, url), url)
        yield from (entry for entry in entries if entry["type"] == "file")


def fetch_page(url: str) -> tuple[list[dict[str, Any]], str | None]:
    """Return the entries at `url`, and the URL of the next page, of which only the query comes from the response."""
    with open_url(url, {}) as response:
        next_link = re.search(r'\?([^>]*)>; *rel="next"', response.headers.get("Link", ""))
        entries = json.load(response)
    if not next_link:
        return entries, None
    return entries, f"{url.partition('?')[0]}?{next_link[1]}"


def get_listed_digest(entry: dict[str, Any]) -> str:
    """Return the `ALGORITHM:HEX` of an entry of a tree listing. No Xet hash can be computed without a library."""
    if entry.get("lfs"):
        return f"sha256:{entry['lfs']['oid']}"
    if entry.get("xetHash"):
        raise HelperError(
            f"the Hub lists no sha256 for {entry['path']!r}, which is in a Xet V2 repo. "
            "Export again where the Hub can be reached, so that the plan has the checksums"
        )
    algorithm = "git-sha256" if len(entry["oid"]) == 64 else "git-sha1"
    return f"{algorithm}:{entry['oid']}"


def matches_any_pattern(path: str, patterns: list[str]) -> bool:
    globs = [pattern + "*" if pattern.endswith("/") else pattern for pattern in patterns]
    return any(fnmatchcase(path, glob) for glob in globs)
