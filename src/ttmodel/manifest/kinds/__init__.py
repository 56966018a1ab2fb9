"""The kinds of server. Other modules read a kind's properties here, and never compare its name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ttmodel.manifest.kinds import commands
from ttmodel.manifest.kinds.phases import LLAMA_PHASES, PLAIN_PHASES, VLLM_PHASES, Phase

DEFAULT_KIND = "vllm-plugin"
API_KEY_VARIABLE = "VLLM_API_KEY"
"""The name of the API key among a server's secrets. A workload renames it to its kind's `key_variable`."""


@dataclass(frozen=True)
class Kind:
    """The properties of one kind of server, which `container.kind` selects."""

    build_command: Callable[[commands.CommandInputs], commands.Command]
    ready_line: str = "Application startup complete"
    ready_line_lag: float = 2
    """The seconds to wait for the ready line once the server responds. At a quiet log level, it is never logged."""
    is_vllm: bool = False
    """The server is vLLM, and takes its flags."""
    loads_gguf: bool = False
    """The server is llama.cpp, which is given one model file."""
    replaces_entrypoint: bool = False
    """The launch ignores the image's entrypoint, whatever the manifest says."""
    is_prebuilt: bool = False
    """Its images come from Tenstorrent's catalogue, and expect the image's user. No recipe builds one."""
    key_variable: str | None = None
    """The variable from which the server reads its API key, if it can check one."""
    key_syntax: str = ""
    """The characters that separate or quote keys in that variable, and so cannot be part of one."""
    is_custom: bool = False
    """The author supplies the command and the ready line, and the server may respond before it is ready."""
    converts_weights: bool = True
    """The first start may write a converted copy of the weights into the compile cache."""
    needs_tenstorrent: bool = False
    launch_keys: tuple[str, ...] = ()
    """The keys of `runtime` that start the server. The first one is required."""
    optional_keys: tuple[str, ...] = ()
    """Further keys of `runtime` that start the server."""
    install_keys: tuple[str, ...] = ()
    """The keys of `runtime` that install it on tt-metal. A kind without any needs a base image."""
    origins: Mapping[str, tuple[str, ...]] = frozendict()
    """The required `install_keys`, each with the sources that it can be installed from."""
    packages: tuple[str, ...] = ()
    """Requirements that a tt-metal build always installs."""
    unknown_meshes: Mapping[str, str] = frozendict()
    """Maps each mesh name that the server rejects to its name for the same chips."""
    fork_launcher: str | None = None
    """Set for a fork of vLLM that includes the plugin. This is the module of tt-metal that starts it."""

    @property
    def serves_openai(self) -> bool:
        """Whether it serves the OpenAI API. It then needs weights, runs offline, and reports readiness on /health."""
        return self.is_vllm or self.loads_gguf

    @property
    def phases(self) -> tuple[Phase, ...]:
        if self.is_vllm:
            return VLLM_PHASES
        if self.loads_gguf:
            return LLAMA_PHASES
        return PLAIN_PHASES


KINDS = {
    "vllm": Kind(commands.build_vllm_command, is_vllm=True, key_variable=API_KEY_VARIABLE, converts_weights=False),
    "vllm-plugin": Kind(
        commands.build_vllm_plugin_command,
        is_vllm=True,
        key_variable=API_KEY_VARIABLE,
        needs_tenstorrent=True,
        install_keys=("vllm", "plugin", "extra_models_dir", "extension", "overrides", "wheels"),
        origins={"vllm": ("version", "wheel", "path"), "plugin": ("path", "repo", "version")},
        unknown_meshes={"QB2": "P300x2"},
    ),
    "vllm-fork": Kind(
        commands.build_vllm_fork_command,
        ready_line="Server ready after",
        # The launcher polls vLLM every 10 s, and ignores SIGTERM until it has received a response.
        ready_line_lag=12,
        is_vllm=True,
        key_variable=API_KEY_VARIABLE,
        needs_tenstorrent=True,
        launch_keys=("model_dir",),
        install_keys=("vllm", "extension"),
        origins={"vllm": ("repo",)},
        fork_launcher=commands.FORK_LAUNCHER,
    ),
    "tt-inference-server": Kind(
        commands.build_tt_inference_server_command,
        is_vllm=True,
        is_prebuilt=True,
        replaces_entrypoint=True,
        key_variable=API_KEY_VARIABLE,
        needs_tenstorrent=True,
        launch_keys=("command",),
    ),
    "llama-cpp": Kind(
        commands.build_llama_cpp_command,
        # The line about listening differs between builds, and old ones log it before they load the model.
        ready_line="model loaded",
        ready_line_lag=0.1,
        loads_gguf=True,
        replaces_entrypoint=True,
        key_variable="LLAMA_API_KEY",
        key_syntax=',"',
        converts_weights=False,
        optional_keys=("program", "model"),
    ),
    "tt-dit-server": Kind(
        commands.build_tt_dit_server_command,
        launch_keys=("app", "mesh_shape_env"),
        install_keys=("packages",),
        packages=("fastapi", "uvicorn", "pydantic>=2", "pillow"),
    ),
    "http-server": Kind(
        commands.build_http_server_command,
        ready_line='"event": "ready"',
        is_custom=True,
        launch_keys=("command", "ready_line"),
        install_keys=("packages", "wheels", "overrides"),
    ),
}
KEY_VARIABLES = {kind.key_variable for kind in KINDS.values() if kind.key_variable}
