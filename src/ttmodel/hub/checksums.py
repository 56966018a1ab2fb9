"""Which checksum the Hub gives for a file, in a listing and in the headers of a download.

A repo's Git objects have SHA-1 or SHA-256 ids. A large file has a sha256 in its `lfs` entry, except in a Xet V2 repo,
where it has only a Xet hash. The `oid` of a large file is that of its pointer file.
"""

from collections.abc import Mapping
from typing import Any

import httpx2

from ttmodel.manifest.file import File
from ttmodel.transfer.checksums import matches_file

ETAG_ALGORITHMS = {40: ("git-sha1",), 64: ("sha256", "git-sha256", "xet")}
"""The algorithms that may have produced an ETag, by its length."""


def get_listed_digest(entry: Mapping[str, Any]) -> str:
    """Return the `ALGORITHM:HEX` of an entry of a tree listing. The result is not validated."""
    if isinstance(entry.get("lfs"), dict):
        return f"sha256:{entry['lfs'].get('oid')}"
    if entry.get("xetHash"):
        return f"xet:{entry['xetHash']}"
    object_id = str(entry.get("oid"))
    algorithm = "git-sha256" if len(object_id) == 64 else "git-sha1"
    return f"{algorithm}:{object_id}"


def matches_headers(response: httpx2.Response, body: bytes) -> bool:
    """Return whether `body` matches the Hub's ETag or Xet hash. It is True if the response has neither."""
    responses = (*response.history, response)
    headers = next((hop.headers for hop in responses if "X-Repo-Commit" in hop.headers), responses[0].headers)
    etag = (headers.get("X-Linked-Etag") or headers.get("ETag", "")).removeprefix("W/").strip('"')
    digests = [f"{algorithm}:{etag}" for algorithm in ETAG_ALGORITHMS.get(len(etag), ())]
    if headers.get("X-Xet-Hash"):
        digests.append(f"xet:{headers['X-Xet-Hash']}")
    return not digests or any(matches_file(body, File("", digest, len(body))) for digest in dict.fromkeys(digests))
