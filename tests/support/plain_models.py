"""Plain models that exist only as listings, for the pure functions of `ttmodel.runtimes`."""

import json

from ttmodel.manifest.file import File
from ttmodel.manifest.model import PlainModelInfo
from ttmodel.manifest.reader import parse_manifest
from ttmodel.runtimes.model import describe_model
from ttmodel.runtimes.plain import make_manifest

MODEL, COMMIT = "acme/Chat-1B", "c" * 40
IMAGE = {"registry": "registry.test", "repository": "vllm", "tag": "vllm:1", "digest": "sha256:" + "d" * 64}
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}


def describe_contents(contents, quantisation=None, name=MODEL, commit=COMMIT):
    """`contents` lists paths, or maps each to its bytes, its JSON or only its size."""
    contents = contents if isinstance(contents, dict) else dict.fromkeys(contents, b"{}")
    data = {
        path: content if isinstance(content, bytes) else json.dumps(content).encode()
        for path, content in contents.items()
    }
    sizes = {path: content if isinstance(content, int) else len(data[path]) for path, content in contents.items()}
    files = [File(path, "sha256:" + "0" * 64, size) for path, size in sizes.items()]
    return describe_model(name, name, commit, files, data.__getitem__, quantisation)


def make_checkpoint(gigabytes=1, name=MODEL, commit=COMMIT, **config):
    """A key of `config` that is None is left out."""
    config = {key: value for key, value in (CONFIG | config).items() if value is not None}
    return describe_contents({"config.json": config, "model.safetensors": int(gigabytes * 10**9)}, None, name, commit)


def make_gguf_model(gigabytes=1):
    return describe_contents({"Chat-Q4_K_M.gguf": int(gigabytes * 10**9)})


def make_plain_manifest(model, template):
    return parse_manifest(make_manifest(model, template, IMAGE, PlainModelInfo(model.id)), "the manifest")
