"""Schema 5.1 manifests as upstream writes them: every key present, nulls included, profiles unmerged."""

import copy

LABEL = "org.tenstorrent.tt-model"
MANIFEST = "tt_kernel_manifest.json"
CREATED = "2026-01-01T00:00:00+00:00"
RUNTIMES = {
    "vllm-plugin": {"vllm": {"version": "0.26.0"}, "lock": "requirements.lock"},
    "vllm-fork": {"model_dir": "models/demos/tiny"},
    "tt-dit-server": {"app": "models.tiny.server:app"},
    "http-server": {"command": ["http-server", "--host", "{host}", "--port={port}"]},
    "vllm": {},
    "llama-cpp": {},
}


def make_serve_fields(**values):
    nullable = ("hardware", "mesh_device", "port", "max_model_len", "max_num_seqs", "block_size")
    empty = dict.fromkeys((*nullable, "server_timeout", "capabilities"))
    return empty | {"additional_config": {}, "args": [], "env": {}} | values


def make_profile(name, **values):
    return make_serve_fields(**values) | {"name": name, "description": None}


def make_weights_entry(repo_id, revision, ignore_patterns=None):
    """Return a `weights` entry, which is also the form of an item of `auxiliary_weights`."""
    return {
        "repo_id": repo_id,
        "revision": revision,
        "allow_patterns": None,
        "ignore_patterns": ignore_patterns,
        "repo_type": "model",
    }


def get_hardware(kind):
    """Return (arch, profiles). The last profile is the default; only `vllm` and `llama-cpp` are for the CPU."""
    if kind in ("vllm", "llama-cpp"):
        return "cpu", [make_profile("cpu", hardware="cpu")]
    return "blackhole", [
        make_profile("p150", hardware="p150", mesh_device="P150", max_num_seqs=8),
        make_profile("p150x2", hardware="p150x2", mesh_device="P150x2", max_num_seqs=16),
        make_profile("p150x4", hardware="p150x4", mesh_device="P150x4"),
    ]


def make_http_server_edit(runtime=None, weights=True, **extensions):
    """Return an `edit` that adapts an http-server manifest to the CPU, with version 2 of `extensions`."""

    def edit(document):
        document |= {"arch": "cpu", "extensions": {"version": 2, **extensions}} | ({} if weights else {"weights": None})
        document["container"] |= {"serve_profiles": [make_profile("cpu", hardware="cpu")], "default_profile": "cpu"}
        document["container"]["runtime"] |= runtime or {}

    return edit


def make_manifest_document(repo_id, image, weights, *, kind="vllm-plugin", env=None):
    """Return the manifest of the package `repo_id`, for an `images.Image` and a weights entry."""
    name = repo_id.partition("/")[2]
    arch, profiles = get_hardware(kind)
    limits = {"max_model_len": 4096, "max_num_seqs": 32, "block_size": 64} if kind.startswith("vllm") else {}
    return {
        "schema_version": "5.1",
        "name": name,
        "tt_metal_version": "0.70.0",
        "arch": arch,
        "device_count": 1 if arch == "cpu" else 4,
        "producer": {"tt_kernel_version": "0.1.0", "created_at": CREATED, "hostname": None},
        "weights": weights,
        "auxiliary_weights": [],
        **dict.fromkeys(("mesh", "entrypoint", "resources", "capabilities")),
        "env": {},
        "bundled": None,
        "deps": None,
        "container": {
            "image": {"registry": "hf", "repository": name, "tag": image.tag, "digest": image.digest},
            "kind": kind,
            "runtime": copy.deepcopy(RUNTIMES[kind]),
            "serve": make_serve_fields(
                port=8000, env={key: str(value) for key, value in (env or {}).items()}, **limits
            ),
            "serve_profiles": profiles,
            "default_profile": profiles[-1]["name"],
            "code_dir": "code",
            "verify": [],
            "built": {
                "image": image.tag,
                "repo": repo_id,
                "tt_model_version": "0.1.0",
                "created_at": CREATED,
                "tt_metal": {
                    "sha": "7" * 40,
                    "describe": "v0.70.0",
                    "dirty": False,
                    "scm_version": "0.70.0",
                    "mode": "local",
                    "remote": None,
                    "branch": "main",
                    "pushed": False,
                },
                "code_sha256": "c" * 64,
                "image_digest": image.digest,
            },
            "card": None,
        },
    }
