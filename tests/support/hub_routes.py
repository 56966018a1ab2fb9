"""The loopback Hub's read routes. Each maps a request to a response, which `hub_server` sends."""

import json
import re
import time
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from urllib.parse import parse_qs, quote, unquote, urlencode

from support.repos import Blob, make_lfs_pointer

MODIFIED = "2026-01-01T00:00:00.000Z"


@dataclass
class Response:
    """The body is `data`, or the bytes `span` of the `blob` that a repository stores as `file`."""

    status: int
    headers: dict = field(default_factory=dict)
    data: bytes = b""
    blob: Blob | None = None
    file: str | None = None
    span: range | None = None


class HubHttpError(Exception):
    def __init__(self, status, message, code=None, **headers):
        self.response = make_json_response({"error": message}, status)
        self.response.headers |= {"X-Error-Message": message, **headers}
        if code:
            self.response.headers["X-Error-Code"] = code


def make_json_response(value, status=200):
    return Response(status, {"Content-Type": "application/json"}, json.dumps(value).encode())


def route_read_request(hub, request):
    if request.token in hub.revoked:
        return HubHttpError(401, "Invalid credentials in Authorization header").response
    for pattern, route in ROUTES:
        if match := re.fullmatch(pattern, request.path):
            parts = {key: unquote(part) for key, part in match.groupdict().items() if part is not None}
            try:
                if "repo" in parts:
                    repo = _get_visible_repo(hub, request, parts["repo"])
                    if repo.id != parts["repo"]:
                        return _redirect_to_canonical_id(request, repo, *match.span("repo"))
                    parts["repo"] = repo
                return route(hub, request, **parts)
            except HubHttpError as error:
                return error.response
    return HubHttpError(404, "No such route").response


def _get_visible_repo(hub, request, repo_id):
    repo = hub.repos.get(repo_id.lower())
    if repo and (not repo.private or request.token in repo.allowed):
        return repo
    status = 404 if repo is None and request.token in hub.users else 401
    raise HubHttpError(status, "Repository not found", "RepoNotFound")


def _redirect_to_canonical_id(request, repo, start, end):
    path = request.path[:start] + repo.id + request.path[end:]
    return Response(307, {"Location": f"{path}?{request.query}" if request.query else path})


def _resolve_commit(repo, revision):
    if sha := repo.resolve(revision):
        return sha
    raise HubHttpError(404, "Revision not found", "RevisionNotFound")


def _get_query_parameter(request, name, default=""):
    return parse_qs(request.query).get(name, [default])[0]


def _paginate_items(hub, request, items):
    start = int(_get_query_parameter(request, "cursor", "0"))
    end = start + min(hub.page_size, int(_get_query_parameter(request, "limit") or hub.page_size))
    reply = make_json_response(items[start:end])
    if end < len(items):
        query = urlencode(parse_qs(request.query) | {"cursor": [end]}, doseq=True)
        reply.headers["Link"] = f'<{hub.url}{request.path}?{query}>; rel="next"'
    return reply


def _summarize_repo(repo):
    return {
        "id": repo.id,
        "modelId": repo.id,
        "author": repo.id.partition("/")[0],
        "private": repo.private,
        "gated": "manual" if repo.gated else False,
        "tags": repo.labels,
        "downloads": 0,
        "likes": 0,
        "lastModified": MODIFIED,
    }


def _describe_large_file(blob, hash_key):
    if blob.xet_hash:
        return {"xetHash": blob.xet_hash}
    pointer = make_lfs_pointer(blob.sha256, blob.size)
    return {"lfs": {hash_key: blob.sha256, "size": blob.size, "pointerSize": len(pointer)}} if blob.lfs else {}


def handle_whoami(hub, request):
    if request.token not in hub.users:
        raise HubHttpError(401, "Invalid credentials in Authorization header")
    auth = {"type": "access_token", "accessToken": {"displayName": "test", "role": "write"}}
    return make_json_response({"type": "user", "name": hub.users[request.token], "orgs": [], "auth": auth})


def search_models(hub, request):
    author, terms = (
        _get_query_parameter(request, "author").lower(),
        _get_query_parameter(request, "search").lower().split(),
    )
    labels = {label for value in parse_qs(request.query).get("filter", []) for label in value.split(",")}
    matches = [
        _summarize_repo(repo)
        for key, repo in hub.repos.items()
        if (not repo.private or request.token in repo.allowed)
        and author in ("", key.partition("/")[0])
        and labels <= set(repo.labels)
        and all(term in key for term in terms)
    ]
    return _paginate_items(hub, request, matches)


def get_model_info(hub, request, repo, revision="main"):
    sha = _resolve_commit(repo, revision)
    detailed = _get_query_parameter(request, "blobs").lower() in ("true", "1")
    siblings = [
        {"rfilename": path}
        | ({"blobId": blob.oid, "size": blob.size, **_describe_large_file(blob, "sha256")} if detailed else {})
        for path, blob in repo.commits[sha].items()
    ]
    return make_json_response(_summarize_repo(repo) | {"sha": sha, "siblings": siblings})


def list_refs(hub, request, repo):
    def describe_refs(named, prefix):
        return [{"name": name, "ref": prefix + name, "targetCommit": sha} for name, sha in named.items()]

    branches, tags = describe_refs(repo.branches, "refs/heads/"), describe_refs(repo.tag_objects, "refs/tags/")
    return make_json_response({"branches": branches, "tags": tags, "converts": []})


def list_commits(hub, request, repo, revision):
    """Newest first, in pages. Git's dates are whole seconds."""
    history, sha = [], _resolve_commit(repo, revision)
    while sha:
        history.append({"id": sha, "date": repo.dates[sha], "title": "Upload", "message": "", "authors": []})
        sha = repo.parents[sha]
    return _paginate_items(hub, request, history)


def list_tree(hub, request, repo, revision, directory=""):
    files = repo.commits[_resolve_commit(repo, revision)]
    directories = {str(parent) for path in files for parent in PurePosixPath(path).parents}
    top = PurePosixPath(directory)
    if directory and str(top) not in directories:
        raise HubHttpError(404, "Entry not found", "EntryNotFound")
    entries = [{"type": "directory", "path": path, "oid": "0" * 40, "size": 0} for path in sorted(directories)]
    entries += [
        {"type": "file", "path": path, "oid": blob.oid, "size": blob.size, **_describe_large_file(blob, "oid")}
        for path, blob in files.items()
    ]
    depth = None if _get_query_parameter(request, "recursive").lower() in ("true", "1") else 1
    return _paginate_items(
        hub, request, [entry for entry in entries if top in PurePosixPath(entry["path"]).parents[:depth]]
    )


def check_access(hub, request, repo):
    if repo.gated and request.token not in repo.allowed:
        raise HubHttpError(403, f"Access to model {repo.id} is restricted", "GatedRepo")
    return Response(200)


def resolve_file(hub, request, repo, revision, file):
    check_access(hub, request, repo)
    sha = _resolve_commit(repo, revision)
    headers = {"X-Repo-Commit": sha}
    blob = repo.commits[sha].get(file)
    if blob is None:
        raise HubHttpError(404, "Entry not found", "EntryNotFound", **headers)
    if not blob.lfs:
        return _serve_content(hub, request, file, blob, headers)
    signature = hub.sign(file, blob, request.headers.get("range"))
    headers["Location"] = f"{hub.cdn_url}/cdn/{blob.sha256}?signature={signature}&name={quote(file)}"
    if blob.xet_hash:
        headers["X-Xet-Hash"] = blob.xet_hash
        headers["X-Xet-Refresh-Route"] = f"{hub.url}/api/models/{repo.id}/xet-read-token/{sha}"
    return Response(302, headers | {"X-Linked-Etag": f'"{blob.etag}"', "X-Linked-Size": blob.size})


def issue_xet_token(hub, request, repo, access, revision="main"):
    """Only a Xet V2 repository has Xet storage. For others, each request to the token's endpoint fails."""
    _resolve_commit(repo, revision)
    if repo.storage_version == 1:
        endpoint = hub.url
    elif access == "read":
        endpoint = repo.xet_storage.create_read_endpoint()
    else:
        endpoint = repo.xet_storage.create_write_endpoint()
    expiration = int(time.time()) + 3600
    reply = make_json_response({"casUrl": endpoint, "accessToken": "xet", "exp": expiration})
    reply.headers |= {"X-Xet-Cas-Url": endpoint, "X-Xet-Access-Token": "xet", "X-Xet-Token-Expiration": expiration}
    return reply


def serve_cdn_file(hub, request):
    signed = hub.get_signed_content(_get_query_parameter(request, "signature"))
    if signed is None:
        return Response(403, data=b"This link has expired")
    file, blob, only_range = signed
    if only_range not in (None, request.headers.get("range")):
        return Response(403, data=b"Auth failed: invalid range")
    return _serve_content(hub, request, file, blob, {})


def _serve_content(hub, request, file, blob, headers):
    headers = headers | {"ETag": f'"{blob.etag}"', "Content-Type": "application/octet-stream"}
    if not hub.ignore_range:
        headers["Accept-Ranges"] = "bytes"
    range_match = re.fullmatch(r"bytes=(\d+)-(\d*)|bytes=-(\d+)", request.headers.get("range", ""))
    if hub.ignore_range or not range_match:
        return Response(200, headers, blob=blob, file=file, span=range(blob.size))
    first, last, tail = range_match.groups()
    start = max(blob.size - int(tail), 0) if tail else int(first)
    span = range(start, min(int(last) + 1, blob.size) if last else blob.size)
    if not span:
        return Response(416, {"Content-Range": f"bytes */{blob.size}"})
    headers["Content-Range"] = f"bytes {span[0]}-{span[-1]}/{blob.size}"
    return Response(206, headers, blob=blob, file=file, span=span)


REPO = r"(?P<repo>[^/]+/[^/]+)"
ROUTES = [
    (r"/api/whoami-v2", handle_whoami),
    (r"/api/models", search_models),
    (rf"/api/models/{REPO}(?:/revision/(?P<revision>[^/]+))?", get_model_info),
    (rf"/api/models/{REPO}/refs", list_refs),
    (rf"/api/models/{REPO}/commits/(?P<revision>[^/]+)", list_commits),
    (rf"/api/models/{REPO}/xet-(?P<access>read|write)-token(?:/(?P<revision>[^/]+))?", issue_xet_token),
    (rf"/api/models/{REPO}/auth-check", check_access),
    (rf"/api/models/{REPO}/tree/(?P<revision>[^/]+)(?:/(?P<directory>.*))?", list_tree),
    (rf"/{REPO}/resolve/(?P<revision>[^/]+)/(?P<file>.+)", resolve_file),
    (r"/cdn/[0-9a-f]{64}", serve_cdn_file),
]
