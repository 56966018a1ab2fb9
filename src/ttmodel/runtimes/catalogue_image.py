"""The paths of the programs and writable directories in an image of Tenstorrent's catalogue."""

from pathlib import PurePosixPath

from ttmodel.launch.workload import P150_DESCRIPTOR
from ttmodel.manifest.kinds.commands import CATALOGUE_ENTRY_PREFIX
from ttmodel.runtimes.template import ImageSettings, Template
from ttmodel.validation.schema import matches_definition

KIND = "tt-inference-server"
_DEFAULT_TT_METAL_HOME = "/home/container_app_user/tt-metal"
_DEFAULT_COMMAND = ("python", "run_vllm_api_server.py")


def make_image_template(arch: str, catalogue_id: str, image: ImageSettings) -> Template:
    """Return the template for `image`, without profiles."""
    tt_metal = _get_tt_metal_home(image)
    home = PurePosixPath(tt_metal).parent
    writable_directories = {
        "CACHE_ROOT": _get_directory(image, "CACHE_ROOT", home / "cache_root"),
        "TT_METAL_LOGS_PATH": _get_directory(image, "TT_METAL_LOGS_PATH", home / "logs"),
    }
    runtime = {
        "command": list(image.entrypoint or _DEFAULT_COMMAND),
        "entry": CATALOGUE_ENTRY_PREFIX + catalogue_id,
        "python_env": _get_directory(image, "PYTHON_ENV_DIR", PurePosixPath(tt_metal, "python_env")),
        "reset": _get_directory(image, "TT_SMI_DIR", home / "tt-smi") + "/.venv/bin/tt-smi",
        # tt-metal's profiler creates the last one when it is imported.
        "writable": [*writable_directories.values(), f"{tt_metal}/build/profiler/build_wasm/traces"],
    }
    return Template(arch, {"kind": KIND, "runtime": runtime, "serve": {"env": writable_directories}})


def get_single_chip_env(image: ImageSettings) -> dict[str, str]:
    """Return the variables that a profile with one Blackhole chip needs in `image`."""
    return {"TT_MESH_GRAPH_DESC_PATH": f"{_get_tt_metal_home(image)}/{P150_DESCRIPTOR}"}


def _get_tt_metal_home(image: ImageSettings) -> str:
    return _get_directory(image, "TT_METAL_HOME", PurePosixPath(_DEFAULT_TT_METAL_HOME))


def _get_directory(image: ImageSettings, variable: str, default: PurePosixPath) -> str:
    directory = image.env.get(variable, "").rstrip("/")
    return directory if matches_definition("container_path", directory) else str(default)
