"""The default images, and the templates with which they or a user's image serve a plain model."""

from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from ttmodel.errors import IncompatibleHostError
from ttmodel.launch.host_info import HostInfo
from ttmodel.launch.workload import P150_DESCRIPTOR
from ttmodel.manifest.hardware import VENDORS
from ttmodel.runtimes.model import PlainModel
from ttmodel.runtimes.sizing import AUTO_CONTEXT, compute_cpu_cache_size, make_device_profiles
from ttmodel.runtimes.template import ImageSettings, Template
from ttmodel.validation import schema

DEFAULT_IMAGES = {
    "vllm-cuda": "docker.io/vllm/vllm-openai:v0.32.0",
    "vllm-cpu": "docker.io/vllm/vllm-openai-cpu:v0.32.0-{processor}",
    "llama-cpp": "ghcr.io/ggml-org/llama.cpp:server-b12316",
    "llama-cpp-cuda": "ghcr.io/ggml-org/llama.cpp:server-cuda-b12407",
}
PROCESSORS = {"x86_64": "x86_64", "amd64": "x86_64", "aarch64": "arm64", "arm64": "arm64"}
"""Maps each value of `platform.machine()` to its name in the tags of vLLM's CPU image."""
LLAMA_SERVER = "llama-server"
LLAMA_CPU_CONTEXT = 8192
"""llama.cpp would reserve memory for a model's whole context, which can take many times as much as the weights."""


def get_host_arch(host_info: HostInfo) -> str:
    """Return the architecture to serve on. A GPU ranks last: next to other accelerators it usually drives a display."""
    archs = sorted(dict.fromkeys(node.arch for node in host_info.nodes), key=lambda arch: arch == "cuda")
    return archs[0] if archs else "cpu"


def get_default_image(
    model: PlainModel, host_info: HostInfo, processor: str, overrides: Mapping[str, str]
) -> str | None:
    """Return the default image for `model` on the host, or None. `processor` is the value of `platform.machine()`."""
    arch = get_host_arch(host_info)
    name = f"vllm-{arch}"
    if model.is_gguf:
        name = "llama-cpp-cuda" if arch == "cuda" else "llama-cpp"
    if name not in DEFAULT_IMAGES:
        return None
    if name in overrides:
        return overrides[name]
    processor_name = PROCESSORS.get(processor.lower())
    if name == "vllm-cpu" and not processor_name:
        return None
    return DEFAULT_IMAGES[name].format(processor=processor_name)


def list_default_images(processor: str, overrides: Mapping[str, str], for_cuda: bool) -> list[str]:
    """Return the built-in and the overriding references of the default images for NVIDIA GPUs, or for the CPU."""
    processor_name = PROCESSORS.get(processor.lower())
    built_in = [(name, reference.format(processor=processor_name)) for name, reference in DEFAULT_IMAGES.items()]
    return [reference for name, reference in (*built_in, *overrides.items()) if name.endswith("-cuda") == for_cuda]


def make_default_template(
    model: PlainModel, host_info: HostInfo, image: ImageSettings, is_custom_image: bool
) -> Template:
    """Return the template that serves `model` on the host with vLLM or llama.cpp from `image`.

    `is_custom_image` is true for an image that the user specified, whose server may be of any version.
    """
    arch = get_host_arch(host_info)
    if model.is_gguf:
        return _make_llama_cpp_template(model, host_info, "cuda" if arch == "cuda" else "cpu", image)
    if arch == "cpu" or image.env.get("VLLM_TARGET_DEVICE") == "cpu":
        return _make_vllm_cpu_template(model, host_info, is_custom_image=is_custom_image)
    if arch not in schema.load_schema("manifest")["$defs"]["arch"]["enum"]:
        raise IncompatibleHostError(
            f"tt-model cannot serve on this host's accelerators, whose architecture is {arch}",
            "Run `tt-model doctor` to check the host, or serve a GGUF model, which runs on the CPU.",
        )
    profiles = make_device_profiles(model, host_info, arch)
    if VENDORS[arch] == "tenstorrent":
        return _make_vllm_plugin_template(arch, profiles, image)
    serve = {"env": {"VLLM_NO_USAGE_STATS": "1"}, "max_model_len": None if is_custom_image else AUTO_CONTEXT}
    return _make_template(arch, {"kind": "vllm", "serve": serve, **profiles})


def _make_template(arch: str, container: Mapping[str, Any], **extensions: object) -> Template:
    return Template(arch, container, {"replace_entrypoint": True, **extensions})


def _make_cpu_profiles() -> dict[str, Any]:
    return {"serve_profiles": [{"name": "cpu", "hardware": "cpu"}], "default_profile": "cpu"}


def _make_vllm_cpu_template(model: PlainModel, host_info: HostInfo, *, is_custom_image: bool) -> Template:
    """Return a template with a cache size. Without one, vLLM requests nearly all RAM, and fails if some is in use."""
    cache_gib, context = compute_cpu_cache_size(model, host_info.ram)
    serve = {
        "max_model_len": None if is_custom_image and context == AUTO_CONTEXT else context,
        # Compiling takes minutes on a CPU, and needs a compiler in the image.
        "args": ["--enforce-eager"],
        "env": {"VLLM_CPU_KVCACHE_SPACE": str(cache_gib), "VLLM_NO_USAGE_STATS": "1"},
    }
    return _make_template("cpu", {"kind": "vllm", "serve": serve, **_make_cpu_profiles()}, shm_size="4g")


def _make_vllm_plugin_template(arch: str, profiles: dict[str, Any], image: ImageSettings) -> Template:
    # A single Blackhole chip needs a mesh descriptor from tt-metal, whose location depends on the image.
    tt_metal_home = image.env.get("TT_METAL_HOME")
    if arch == "blackhole" and tt_metal_home:
        descriptor = f"{tt_metal_home.rstrip('/')}/{P150_DESCRIPTOR}"
        for profile in profiles["serve_profiles"]:
            if profile["hardware"] in ("p100", "p150"):
                profile["env"] = {"TT_MESH_GRAPH_DESC_PATH": descriptor}
    return _make_template(arch, {"kind": "vllm-plugin", "serve": {"max_num_seqs": 32, "block_size": 64}, **profiles})


def _make_llama_cpp_template(model: PlainModel, host_info: HostInfo, arch: str, image: ImageSettings) -> Template:
    container: dict[str, Any] = {"kind": "llama-cpp"}
    program = _find_llama_server(image)
    if program:
        container["runtime"] = {"program": program}
    if arch == "cpu":
        return _make_template(arch, container | {"serve": {"max_model_len": LLAMA_CPU_CONTEXT}, **_make_cpu_profiles()})
    return _make_template(arch, container | make_device_profiles(model, host_info, arch))


def _find_llama_server(image: ImageSettings) -> str | None:
    """Return the path of llama-server, or None to use `PATH`. The `full` image starts a script in its directory."""
    for argument in image.entrypoint:
        path = PurePosixPath(image.workdir or "/", argument)
        if "/" in argument and " " not in argument and (path.name == LLAMA_SERVER or str(path) == "/app/tools.sh"):
            return str(path.with_name(LLAMA_SERVER))
    return None
