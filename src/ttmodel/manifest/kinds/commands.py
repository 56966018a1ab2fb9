"""The command and the environment variables that start each kind of server."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ttmodel.manifest.gguf import GgufFiles
from ttmodel.manifest.profiles import Profile

PORT_PLACEHOLDER = "\0port\0"
"""A placeholder for the port in a command. No manifest or argument can contain a NUL."""

USE_EXEC_FORM = 'In the Dockerfile, use the exec form, such as CMD ["python3", "server.py"].'
WEIGHTS_PLACEHOLDER = "{weights}"
"""A placeholder for the weights directory in an author's command."""

FORK_LAUNCHER = "models.common.readiness_check.run_vllm_server"
ALL_INTERFACES = "0.0.0.0"
LLAMA_CPP_ENV = frozendict(LLAMA_ARG_CORS_ORIGINS="localhost")
"""By default, llama-server lets every web page use it. Older builds ignore this variable, but reject its flag."""
CATALOGUE_ENTRY_PREFIX = "model_specs/"
"""`runtime.entry` is a path into an image's catalogue. Unlike an id of weights, it stays the same for a fine-tune."""


@dataclass(frozen=True)
class CommandInputs:
    """The values from which a kind builds its command."""

    profile: Profile
    runtime: Mapping[str, Any]
    model: str | None
    revision: str | None
    extra_args: Sequence[str]
    served_name: str | None = None
    snapshot: str | None = None
    """The weights directory in the container."""
    gguf: GgufFiles | None = None
    """Its paths are relative to `snapshot`."""
    expands_weights_placeholder: bool = False
    """In version 1 of `extensions`, `{weights}` is ordinary text."""


Command = tuple[list[str], Mapping[str, str | None]]
"""A command and its variables. A variable without a value is left out."""


def _format_option(flag: str, value: object) -> list[str]:
    return [] if value is None else [flag, str(value)]


def _format_json_option(flag: str, value: object) -> list[str]:
    return _format_option(flag, json.dumps(value) if value else None)


def _build_parser_arguments(profile: Profile, reasoning_flag: str = "--reasoning_parser") -> list[str]:
    arguments = []
    if profile.tool_parser:
        arguments += ["--enable-auto-tool-choice", "--tool-call-parser", profile.tool_parser]
    if profile.reasoning_parser:
        arguments += [reasoning_flag, profile.reasoning_parser]
    return arguments


def _build_vllm_serve(inputs: CommandInputs, parser_arguments: list[str]) -> list[str]:
    profile = inputs.profile
    return [
        *("vllm", "serve", str(inputs.model)),
        *_format_option("--revision", inputs.revision),
        *_format_option("--max-model-len", profile.max_model_len),
        *_format_option("--max-num-seqs", profile.max_num_seqs),
        *_format_option("--block-size", profile.block_size),
        *_format_json_option("--additional-config", profile.additional_config),
        *parser_arguments,
        *profile.args,
        *("--port", PORT_PLACEHOLDER),
        *inputs.extra_args,
    ]


def build_vllm_command(inputs: CommandInputs) -> Command:
    """Return the command of the kind `vllm`."""
    caches = {"VLLM_CACHE_ROOT": "/cache/vllm", "TORCHINDUCTOR_CACHE_DIR": "/cache/inductor"}
    return _build_vllm_serve(inputs, _build_parser_arguments(inputs.profile, "--reasoning-parser")), caches


def build_vllm_plugin_command(inputs: CommandInputs) -> Command:
    """Return the command of the kind `vllm-plugin`."""
    # HF_MODEL must be the repository id, because tt_transformers names the model after it.
    env = {"MESH_DEVICE": inputs.profile.mesh_device, "HF_MODEL": inputs.model}
    return _build_vllm_serve(inputs, _build_parser_arguments(inputs.profile)), env


def build_vllm_fork_command(inputs: CommandInputs) -> Command:
    """Return the command of the kind `vllm-fork`, whose launcher takes vLLM's arguments as one string."""
    profile = inputs.profile
    vllm_arguments = [
        *_format_option("--revision", inputs.revision),
        *profile.args,
        *_build_parser_arguments(profile),
        *inputs.extra_args,
    ]
    command = [
        *("python", "-m", FORK_LAUNCHER, "--stages", "serve"),
        *("--model-dir", inputs.runtime["model_dir"]),
        *("--hf-model", str(inputs.model)),
        *("--mesh-device", str(profile.mesh)),
        *_format_option("--max-num-seqs", profile.max_num_seqs),
        *_format_option("--max-model-len", profile.max_model_len),
        *_format_option("--block-size", profile.block_size),
        *_format_option("--server-timeout", profile.server_timeout),
        *("--port", PORT_PLACEHOLDER),
        *_format_json_option("--tt-config", profile.additional_config.get("tt")),
        *("--additional-server-args", shlex.join(vllm_arguments)),
    ]
    return command, {"HF_MODEL": inputs.model, "PYTHONUNBUFFERED": "1"}


def build_tt_inference_server_command(inputs: CommandInputs) -> Command:
    """Return the command of the kind `tt-inference-server`.

    The image looks up its settings by the model and the profile's --tt-device. A flag overrides such a setting.
    """
    profile = inputs.profile
    command = [
        *inputs.runtime["command"],
        *("--model", inputs.runtime["entry"].removeprefix(CATALOGUE_ENTRY_PREFIX)),
        *_format_option("--served-model-name", inputs.served_name),
        *_format_option("--revision", inputs.revision),
        *_format_option("--tokenizer-revision", inputs.revision),
        *_format_option("--max-model-len", profile.max_model_len),
        *_format_option("--max-num-seqs", profile.max_num_seqs),
        *_build_parser_arguments(profile, "--reasoning-parser"),
        *profile.args,
        *("--service-port", PORT_PLACEHOLDER),
        *inputs.extra_args,
    ]
    return command, {"MESH_DEVICE": profile.mesh_device, "MODEL_WEIGHTS_DIR": inputs.snapshot}


def build_llama_cpp_command(inputs: CommandInputs) -> Command:
    """Return the command of the kind `llama-cpp`."""
    profile = inputs.profile
    gguf = inputs.gguf
    # llama.cpp divides its context among its slots, but `max_model_len` is what each request may use.
    context_size = max(profile.max_model_len or 0, 0) * (profile.max_num_seqs or 1)
    model_path = f"{inputs.snapshot}/{gguf.model}" if gguf else inputs.runtime.get("model")
    projector_path = f"{inputs.snapshot}/{gguf.projector}" if gguf and gguf.projector else None
    command = [
        inputs.runtime.get("program") or "llama-server",
        *_format_option("-m", model_path),
        *_format_option("--mmproj", projector_path),
        *("--alias", str(inputs.model)),
        *_format_option("--ctx-size", context_size or None),
        *_format_option("--parallel", profile.max_num_seqs),
        *profile.args,
        *("--host", ALL_INTERFACES, "--port", PORT_PLACEHOLDER),
        *inputs.extra_args,
    ]
    return command, LLAMA_CPP_ENV


def build_tt_dit_server_command(inputs: CommandInputs) -> Command:
    """Return the command of the kind `tt-dit-server`."""
    profile = inputs.profile
    runtime = inputs.runtime
    uvicorn = ("python", "-m", "uvicorn", "--host", ALL_INTERFACES, "--port", PORT_PLACEHOLDER, "--lifespan", "on")
    env = {
        "HF_MODEL": inputs.model,
        "MESH_DEVICE": profile.mesh_device,
        runtime.get("mesh_shape_env") or "FLUX2_MESH_SHAPE": "{}x{}".format(*profile.mesh),
        "TT_MODEL_WEIGHTS_REVISION": inputs.revision,
    }
    return [*uvicorn, *profile.args, runtime["app"], *inputs.extra_args], env


def is_dropping_arguments(command: Sequence[str]) -> bool:
    """Return whether `command` has `sh -c SCRIPT` with a script that ignores the arguments which follow it."""
    for program, flag, script in zip(command, command[1:], command[2:], strict=False):
        if program.endswith("sh") and flag == "-c" and not re.search(r"\$\{?[@*0-9]", script):
            return True
    return False


def build_http_server_command(inputs: CommandInputs) -> Command:
    """Return the author's command of the kind `http-server`, with its placeholders expanded."""
    arguments = [
        argument.replace("{host}", ALL_INTERFACES).replace("{port}", PORT_PLACEHOLDER)
        for argument in inputs.runtime["command"]
    ]
    arguments += inputs.profile.args
    if inputs.expands_weights_placeholder and inputs.snapshot:
        arguments = [argument.replace(WEIGHTS_PLACEHOLDER, inputs.snapshot) for argument in arguments]
    env = {"TT_MODEL_WEIGHTS_REVISION": inputs.revision}
    if any("llama-server" in argument for argument in arguments):
        env |= LLAMA_CPP_ENV
    return [*arguments, *inputs.extra_args], env
