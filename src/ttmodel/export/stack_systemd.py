"""Exports a systemd unit that runs `tt-model up` for a stack."""

import os
import pwd
import re
import shutil
import sys
from pathlib import Path

from ttmodel.engine.client import ContainerEngine, EngineConnectionError
from ttmodel.errors import ExportError, suppress_and_log
from ttmodel.export.formats.stack_unit import Account, StackUnit, render_stack_unit
from ttmodel.export.inputs import check_utf8, uses_key_variable
from ttmodel.hub.token import HUB_TOKEN_VARIABLES
from ttmodel.launch.vendors import EngineCapabilities
from ttmodel.stacks.stack_file import StackFile, read_stack_file
from ttmodel.transfer.network import CA_VARIABLES
from ttmodel.utils.formatting import format_list
lazy from ttmodel.events import Reporter
lazy from ttmodel.settings import Settings
lazy from ttmodel.storage import LocalStorage

_PATH_VARIABLES = (
    "XDG_CACHE_HOME",
    "XDG_CONFIG_HOME",
    "TT_MODEL_HOST_ROOT",
    "DOCKER_CONFIG",
    "DOCKER_CERT_PATH",
    "REGISTRY_AUTH_FILE",
    *CA_VARIABLES,
)
_HUB_PATH_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_XET_CACHE", "HF_TOKEN_PATH")
"""huggingface_hub expands `~` and variables in these."""
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy")
_URL_VARIABLES = ("HF_ENDPOINT", *_PROXY_VARIABLES, *map(str.upper, _PROXY_VARIABLES))
_OTHER_VARIABLES = (
    "DOCKER_HOST",
    "DOCKER_CONTEXT",
    "DOCKER_TLS_VERIFY",
    "no_proxy",
    "NO_PROXY",
    "TT_MODEL_READY_TIMEOUT",
    "HF_HUB_OFFLINE",
    "HF_HUB_DISABLE_IMPLICIT_TOKEN",
    "HF_HUB_DOWNLOAD_TIMEOUT",
)


class StackSystemdExporter:
    """Renders the unit that starts a stack at boot, with the user's current environment. It changes nothing."""

    def __init__(
        self, *, engine: ContainerEngine, storage: LocalStorage, settings: Settings, reporter: Reporter
    ) -> None:
        self._engine = engine
        self._storage = storage
        self._settings = settings
        self._reporter = reporter

    def export(self, path: Path, program_name: str) -> str:
        """Return the unit for the stack file at `path`. `program_name` is the `argv[0]` of this command."""
        stack_file = read_stack_file(path)
        program = _find_program(program_name)
        env, secret_names = _collect_environment(self._settings)
        runtime, socket_path = self._inspect_engine()
        if socket_path:
            # The unit names the socket, because another engine may be detected first at boot.
            env["DOCKER_HOST"] = f"unix://{socket_path}"
        requires_key = uses_key_variable(stack_file, self._settings, self._storage)
        if requires_key:
            secret_names.append("TT_MODEL_API_KEY")
        required_paths = (
            stack_file.path.parent,
            stack_file.keys_path,
            program,
            env["HOME"],
            self._storage.layout.root,
            self._storage.weights.root,
        )
        unit = StackUnit(
            name=stack_file.stack.name,
            program=program,
            file=str(stack_file.path),
            account=None if runtime.rootless else _get_account(socket_path),
            engine=runtime.name,
            env=env,
            secrets=list(dict.fromkeys((*_list_model_secrets(stack_file), *secret_names))),
            paths=[os.path.realpath(required_path) for required_path in required_paths if required_path],
            requires_key=requires_key,
        )
        check_utf8(program, unit.file, *env.values(), *unit.paths)
        if unit.secrets:
            self._reporter.warn(f"The unit contains no secret. Set {format_list(unit.secrets)} in {unit.env_file}")
        return render_stack_unit(unit)

    def _inspect_engine(self) -> tuple[EngineCapabilities, Path | None]:
        """Return the engine's capabilities, and its Unix socket if it has one."""
        try:
            runtime = self._engine.runtime
            address = self._engine.address
        except EngineConnectionError as error:
            self._reporter.warn(f"{error.cause}. The unit is for a Docker engine that runs as root")
            return EngineCapabilities(), None
        scheme, _, path = address.partition("://")
        if not scheme.endswith("unix"):
            return runtime, None
        return runtime, Path("/", path)


def _find_program(program_name: str) -> str:
    """Return the absolute path of `tt-model`. A link is not resolved, because an upgrade may change its target."""
    program = shutil.which(program_name) or shutil.which("tt-model", path=Path(sys.executable).parent)
    if program is None:
        raise ExportError("The unit needs the path of `tt-model`, which cannot be found", "Run the installed command.")
    return str(Path(program).absolute())


def _list_model_secrets(stack_file: StackFile) -> list[str]:
    names: list[str] = []
    for model in stack_file.stack.models.values():
        names.extend(name for name, value in model.env.items() if value is None)
    return names


def _collect_environment(settings: Settings) -> tuple[dict[str, str], list[str]]:
    """Return the variables for the unit, and the names of those that are set but contain a secret."""
    env = {"HOME": str(Path.home().absolute())}
    secret_names = [name for name in HUB_TOKEN_VARIABLES if settings.get(name)]
    for name in (*_PATH_VARIABLES, *_HUB_PATH_VARIABLES, *_URL_VARIABLES, *_OTHER_VARIABLES):
        value = settings.get(name)
        if not value:
            continue
        if name in _HUB_PATH_VARIABLES:
            value = os.path.expandvars(os.path.expanduser(value))  # noqa: PTH111
        if name in _PATH_VARIABLES or name in _HUB_PATH_VARIABLES:
            value = str(Path(value).absolute())
        elif name in _URL_VARIABLES and "@" in value:
            value = re.sub(r"^(\w+://)?.*@", r"\1", value.strip(), flags=re.DOTALL)
            secret_names.append(name)
        env[name] = value
    return env, secret_names


def _get_account(socket_path: Path | None) -> Account:
    """Return the current user, with the socket's group if that is needed and systemd would not add it."""
    uid = os.getuid()
    gid = os.getgid()
    default_groups = {gid}
    # systemd adds the groups of a user that it knows, unless the primary group is root's.
    if gid != 0:
        with suppress_and_log(KeyError):
            default_groups.update(os.getgrouplist(pwd.getpwuid(uid).pw_name, gid))
    required_groups = set()
    if socket_path and uid != 0:
        with suppress_and_log(OSError):
            socket_status = socket_path.stat()
            if socket_status.st_uid != uid and socket_status.st_gid in os.getgroups():
                required_groups.add(socket_status.st_gid)
    return Account(uid, gid, tuple(required_groups - default_groups))
