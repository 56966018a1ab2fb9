"""The variables that put the caches of Inductor, Triton and the CUDA driver into the compile cache."""

from collections.abc import Iterable

DEFAULT_DIRECTORIES = frozendict(
    TORCHINDUCTOR_CACHE_DIR="/cache/inductor", TRITON_CACHE_DIR="/cache/triton", CUDA_CACHE_PATH="/cache/cuda"
)
VLLM_TRITON_DIRECTORY = "/cache/inductor/triton/0"
"""Inductor's default for device 0, where the stored and published caches of the kind vllm have their kernels."""
HOME_DIRECTORIES = frozendict(TRITON_CACHE_DIR=".triton/cache", CUDA_CACHE_PATH=".nv/ComputeCache")
"""The directory below HOME that each compiler uses if its variable is unset."""


def get_compiler_cache_env(kind: str, image_env: Iterable[str] = ()) -> dict[str, str]:
    """Return the default variables for a server of `kind`, except those that the image sets as NAME=VALUE."""
    env = dict(DEFAULT_DIRECTORIES)
    if kind == "vllm":
        env["TRITON_CACHE_DIR"] = VLLM_TRITON_DIRECTORY
    for entry in image_env:
        name, _, value = entry.partition("=")
        if value:
            env.pop(name, None)
    return env


def get_home_cache_directories(kind: str) -> dict[str, str]:
    """Map each compiler's directory in the home to its default directory, both relative to a compile cache."""
    env = get_compiler_cache_env(kind)
    return {f"home/{directory}": env[name].removeprefix("/") for name, directory in HOME_DIRECTORIES.items()}
