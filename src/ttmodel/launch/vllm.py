"""What tt-model adds to vLLM's command: time to close the devices, and the API key on every route.

The scripts of images/vllm/ are embedded in the command, so a printed or exported launch needs no additional file.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ttmodel.utils import resources

SHUTDOWN_SECONDS = 100
"""After this time vLLM kills the process that holds the devices. The rest of the grace period is for its exit."""
FORCED_KILL_PATTERN = re.compile(
    r"WARNING.*(force killing remaining process|Executor: .*sending SIGKILL)"
    r"|^\s*Did not exit after SIGTERM; sending SIGKILL"
)
"""What vLLM and the launcher of its fork log when they kill that process or a worker. The exit code is still 0."""
_SCRIPT_WRAPPER = ("python3", "-c", "import sys; exec(sys.argv[1])")
_ACTIVATION_WRAPPER = ("/bin/bash", "-c", 'source "$0/bin/activate" && exec "$@"')


@dataclass(frozen=True)
class CommandAdditions:
    """What tt-model adds to a command. `default_args` precede the profile's arguments; `required_args` follow."""

    wrapper: tuple[str, ...] = ()
    """Programs that run before the server. Each replaces itself with the rest of the command."""
    default_args: tuple[str, ...] = ()
    required_args: tuple[str, ...] = ()


def get_command_additions(runtime: Mapping[str, Any], has_key: bool) -> CommandAdditions:
    """Return the additions for the vLLM that `runtime` describes. `has_key` is whether it has an API key."""
    supports_timeout = _supports_shutdown_timeout(runtime.get("vllm"))
    wrapper: list[str] = []
    default_args: list[str] = []
    required_args: list[str] = []
    if supports_timeout is None:
        wrapper += [*_SCRIPT_WRAPPER, resources.read_text("images/vllm/shutdown_flag.py")]
    if supports_timeout is not False:
        default_args += ["--shutdown-timeout", str(SHUTDOWN_SECONDS)]
    if has_key:
        wrapper += [*_SCRIPT_WRAPPER, resources.read_text("images/vllm/tt_model_key.py")]
        required_args += ["--middleware", "tt_model_key.RequireKey"]
    else:
        # Releases of vLLM before October 2026 allow every web origin. With a key, web pages are already blocked.
        default_args += ["--allowed-origins", "[]"]
    return CommandAdditions(tuple(wrapper), tuple(default_args), tuple(required_args))


def make_activation_wrapper(directory: str) -> tuple[str, ...]:
    """Return a wrapper that activates the virtual environment in `directory` for the rest of the command."""
    return (*_ACTIVATION_WRAPPER, directory)


def unwrap_command(command: tuple[str, ...], program: str | None = None) -> tuple[str, ...]:
    """Return the server's command from the `command` of its container, without the wrappers.

    If the first argument became the container's entrypoint, `command` omits it, and `program` must be the server's.
    """
    for wrapper in (_ACTIVATION_WRAPPER, _SCRIPT_WRAPPER):
        prefix = wrapper[1:] if program else wrapper
        if command[: len(prefix)] == prefix:
            return unwrap_command(command[len(prefix) + 1 :])
    return (program, *command) if program else command


def remove_api_key(args: Sequence[str]) -> tuple[str, ...]:
    """Remove `--api-key` and its values. vLLM also accepts an abbreviation, and `_` in place of `-`."""
    remaining = []
    is_key_argument = False
    for argument in args:
        if argument.startswith("-"):
            is_key_argument = argument.replace("_", "-").startswith("--api-k")
        if not is_key_argument:
            remaining.append(argument)
    return tuple(remaining)


def _supports_shutdown_timeout(origin: object) -> bool | None:
    """Return whether `origin` names vLLM 0.18 or later, or None if that can be determined only in the container."""
    fields = origin if isinstance(origin, dict) else {}
    version_text = str(fields.get("version") or fields.get("wheel_name") or fields.get("wheel")).rpartition("/")[2]
    release = re.match(r"(?:vllm-|v)?(?!0\.18\.0\.?(?:dev|rc))(\d{1,4})\.(\d{1,4})", version_text)
    if not release:
        return None
    version = (int(release[1]), int(release[2]))
    # A checkout without tags is built as 0.1, whatever its age.
    if version <= (0, 1):
        return None
    return version >= (0, 18)
