"""The loopback Hub's write side: repos, settings, LFS uploads, commits, branches and tags."""

import base64
import hashlib
import json
import re

import yaml

from support.hub_routes import REPO, HubHttpError, Response, make_json_response
from support.repos import LFS_SIZE, LFS_SUFFIXES


def route_write_request(hub, request, body):
    """`body` is a file."""
    for pattern, route in ROUTES:
        if match := re.fullmatch(pattern, request.path):
            parts = match.groupdict()
            try:
                if hub.on_write:
                    hub.on_write(request)
                if route is not upload_lfs_file and request.token not in hub.users:
                    raise HubHttpError(401, "Invalid credentials in Authorization header")
                if "repo" in parts:
                    parts["repo"] = _get_writable_repo(hub, request, parts["repo"])
                return route(hub, request, body, **parts)
            except HubHttpError as error:
                return error.response
    return HubHttpError(404, "No such route").response


def _get_writable_repo(hub, request, repo_id):
    repo = hub.repos.get(repo_id.lower())
    if not repo or request.token not in repo.allowed:
        raise HubHttpError(403 if repo else 404, "You have no write access to this repository")
    return repo


def create_repo(hub, request, body):
    payload = json.loads(body.read_bytes())
    repo_id = f"{payload['organization']}/{payload['name']}"
    if repo_id.lower() in hub.repos:
        return make_json_response({"error": "You already created this repo", "url": f"{hub.url}/{repo_id}"}, 409)
    hub.ensure_repo(repo_id, private=_is_private(payload), allowed=[request.token]).commit({".gitattributes": ""})
    return make_json_response({"url": f"{hub.url}/{repo_id}"})


def update_settings(hub, request, body, repo):
    repo.private = _is_private(json.loads(body.read_bytes()))
    return make_json_response({})


def _is_private(payload):
    return payload.get("private", payload.get("visibility") == "private")


def validate_card(hub, request, body):
    licence = _parse_front_matter(json.loads(body.read_bytes())["content"]).get("license", "mit")
    errors = [{"message": '"license" is not one that the Hub knows'}] if licence != licence.lower() else []
    return make_json_response({"errors": errors, "warnings": []}, 400 if errors else 200)


def _parse_front_matter(card):
    return yaml.safe_load(card.split("---")[1]) if card.startswith("---") else {}


def handle_preupload(hub, request, body, repo, name):
    """Return the hash of each path at the revision `name`. The library omits a file that equals it."""
    if not repo.resolve(name):
        raise HubHttpError(404, "Revision not found", "RevisionNotFound")
    payload, existing_files = json.loads(body.read_bytes()), repo.list_files(name)
    gitignore = existing_files.get(".gitignore")
    rules = tuple(payload.get("gitIgnore", gitignore.file.read_text() if gitignore else "").split())

    def describe_file(path, size):
        entry = {"path": path, "uploadMode": "regular", "shouldIgnore": path.startswith(rules)}
        if size >= LFS_SIZE or path.endswith(LFS_SUFFIXES):
            entry["uploadMode"] = "xet" if repo.storage_version == 2 else "lfs"
        if path in existing_files:
            blob = existing_files[path]
            entry["xetHash" if blob.xet_hash else "oid"] = blob.etag
        return entry

    return make_json_response({"files": [describe_file(file["path"], file["size"]) for file in payload["files"]]})


def handle_lfs_batch(hub, request, body, repo):
    if repo.storage_version == 2:
        raise HubHttpError(400, "A Xet V2 repository accepts no LFS upload")
    if repo.private and not hub.private_quota:
        raise HubHttpError(403, "Private repository storage limit reached")
    objects = json.loads(body.read_bytes())["objects"]
    for lfs_object in objects:
        if (repo.id, lfs_object["oid"]) not in hub.uploads:
            lfs_object["actions"] = {"upload": {"href": f"{hub.cdn_url}/upload/{repo.id}/{lfs_object['oid']}"}}
    return make_json_response({"transfer": "basic", "objects": objects})


def upload_lfs_file(hub, request, body, repo_id, oid):
    if hashlib.sha256(body.read_bytes()).hexdigest() != oid:
        raise HubHttpError(400, "The upload does not match its checksum")
    hub.uploads[repo_id, oid] = body
    return Response(200)


def _get_upload(hub, repo, value):
    if value["algo"] != "xet":
        return hub.uploads[repo.id, value["oid"]]
    path = repo.xet_storage.extract_upload(value["oid"], value["size"])
    if not path:
        raise HubHttpError(400, "No file with this Xet hash was uploaded")
    return path


def create_commit(hub, request, body, repo, name):
    header, *operations = map(json.loads, body.read_bytes().splitlines())
    if header["value"].get("parentCommit") not in (None, repo.resolve(name)):
        raise HubHttpError(412, "A commit has happened since")
    content = {
        "file": lambda value: base64.b64decode(value["content"]),
        "lfsFile": lambda value: _get_upload(hub, repo, value),
        "deletedFile": lambda value: None,
    }
    files = {operation["value"]["path"]: content[operation["key"]](operation["value"]) for operation in operations}
    if files.get("README.md"):
        repo.labels = _parse_front_matter(files["README.md"].decode()).get("tags", [])
    sha = repo.commit(files, branch=name)
    if hub.after_commit:
        hub.after_commit(repo)
    return make_json_response({"commitUrl": f"{hub.url}/{repo.id}/commit/{sha}", "commitOid": sha})


def handle_tag(hub, request, body, repo, name):
    """A POST names the revision to tag, and a DELETE names the tag. A tag cannot be overwritten."""
    if not repo.resolve(name) or (request.method == "DELETE" and name not in repo.tags):
        raise HubHttpError(404, "Revision not found", "RevisionNotFound")
    if request.method == "DELETE":
        del repo.tags[name], repo.tag_objects[name]
    elif (payload := json.loads(body.read_bytes()))["tag"] in repo.tags:
        raise HubHttpError(409, "Tag reference exists already")
    else:
        repo.tag(payload["tag"], name, annotated="message" in payload)
    return make_json_response({})


def handle_branch(hub, request, body, repo, name):
    if request.method == "DELETE":
        del repo.branches[name]
    elif name in repo.branches:
        raise HubHttpError(409, "Reference already exists")
    else:
        repo.branches[name] = repo.resolve(json.loads(body.read_bytes()).get("startingPoint", "main"))
    return make_json_response({})


ROUTES = [
    (r"/api/repos/create", create_repo),
    (r"/api/validate-yaml", validate_card),
    (rf"/api/models/{REPO}/settings", update_settings),
    (rf"/api/models/{REPO}/preupload/(?P<name>[^/]+)", handle_preupload),
    (rf"/{REPO}\.git/info/lfs/objects/batch", handle_lfs_batch),
    (r"/upload/(?P<repo_id>[^/]+/[^/]+)/(?P<oid>[0-9a-f]{64})", upload_lfs_file),
    (rf"/api/models/{REPO}/commit/(?P<name>[^/]+)", create_commit),
    (rf"/api/models/{REPO}/tag/(?P<name>[^/]+)", handle_tag),
    (rf"/api/models/{REPO}/branch/(?P<name>[^/]+)", handle_branch),
]
