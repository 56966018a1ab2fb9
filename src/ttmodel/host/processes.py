"""The processes that use a device."""

import os
import pwd
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ttmodel.errors import suppress_and_log
from ttmodel.host import nvml
from ttmodel.host.machine import read_host_file
from ttmodel.launch.host_info import DeviceNode

# These programs open devices only to monitor them, so they do not occupy a chip.
MONITORS = re.compile(
    r"tt[-_](smi|top|toplike|telemetry\w*|metrics\w*)|nvtop|nvitop|btop|hl-smi|nvidia-(smi|persiste\w*)|nv-(hostengine|fabricmanage\w*)"
    r"|dcgm\S*|Xorg|Xwayland|gnome-shell"
)


@dataclass(frozen=True)
class DeviceProcess:
    """A process that has the device node with the id `node` open."""

    node: int
    pid: int
    name: str
    user: str
    """`user NAME`, or `uid NUMBER` for a uid without a passwd entry. It is empty if the owner is unknown."""
    container: str | None
    """The id of the container that it runs in."""

    def __str__(self) -> str:
        if not self.pid:
            return "a process outside this PID namespace"
        details = filter(None, (self.name or "unknown", self.user))
        return f"process {self.pid} ({', '.join(details)})"


def get_user_name(uid: int) -> str:
    """Return the name of `uid`, or `uid NUMBER` if it has no passwd entry."""
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"uid {uid}"


def list_device_processes(root: Path, nodes: Sequence[DeviceNode]) -> list[DeviceProcess]:
    """Return the processes that use `nodes`.

    Tenstorrent's driver and NVML list those of all users. Without such a list, only root sees other users' ones.
    """
    gpu_statuses = nvml.query_gpus() if any(node.arch == "cuda" and node.selector for node in nodes) else {}
    pairs: set[tuple[int, int]] = set()
    node_ids_by_path: dict[str, int] = {}
    for node in nodes:
        pids = root / f"proc/driver/tenstorrent/{node.id}/pids"
        gpu_status = gpu_statuses.get(node.selector)
        if node.path.parent.name == "tenstorrent" and pids.exists():
            pairs |= {(node.id, int(pid)) for pid in read_host_file(pids).split() if pid.isdecimal()}
        elif gpu_status and gpu_status.pids is not None:
            pairs |= {(node.id, _resolve_gpu_pid(root, pid)) for pid in gpu_status.pids}
        else:
            node_ids_by_path |= {str(node.path): node.id, f"/{node.path.relative_to(root)}": node.id}
    if node_ids_by_path:
        pairs.update(_iter_node_users(root, node_ids_by_path))
    return [_read_process(root, node, pid) for node, pid in sorted(pairs) if not _is_monitor(root / f"proc/{pid}")]


def _resolve_gpu_pid(root: Path, pid: int) -> int:
    """Return `pid`, or 0 if it names an unrelated process here. NVML may report the pids of another PID namespace."""
    with suppress_and_log(OSError):
        targets = [descriptor.readlink() for descriptor in (root / f"proc/{pid}/fd").iterdir()]
        if not any(target.name.startswith("nvidia") for target in targets):
            return 0
    return pid


def _iter_node_users(root: Path, nodes: dict[str, int]) -> Iterator[tuple[int, int]]:
    readable = (directory for directory in (root / "proc").glob("[0-9]*") if os.access(directory / "fd", os.R_OK))
    for process in readable:
        with suppress_and_log(OSError):
            for descriptor in (process / "fd").iterdir():
                with suppress_and_log(OSError):
                    target = str(descriptor.readlink())
                    if target in nodes:
                        yield nodes[target], int(process.name)


def _is_monitor(process: Path) -> bool:
    """Return whether `process` is in `MONITORS`. tt-smi is a Python script, so its name may follow the interpreter."""
    program, *arguments = read_host_file(process / "cmdline").split("\0")
    names = [read_host_file(process / "comm"), Path(program).name]
    if "python" in Path(program).name:
        script = next((argument for argument in arguments if not argument.startswith("-")), "")
        names.append(Path(script).name)
    return any(MONITORS.fullmatch(name) for name in names)


def _read_process(root: Path, node: int, pid: int) -> DeviceProcess:
    directory = root / f"proc/{pid}"
    uid = re.search(r"^Uid:\s*(\d+)", read_host_file(directory / "status"), re.MULTILINE)
    container = re.search("[0-9a-f]{64}", read_host_file(directory / "cgroup"))
    user = _describe_user(int(uid[1])) if uid else ""
    return DeviceProcess(node, pid, read_host_file(directory / "comm"), user, container[0] if container else None)


def _describe_user(uid: int) -> str:
    name = get_user_name(uid)
    return name if name == f"uid {uid}" else f"user {name}"


def is_running(pid: int) -> bool:
    """Return whether the process `pid` exists. The signal 0 has no effect on it."""
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def is_in_container(pid: int, container: str) -> bool:
    """Return whether `pid` runs in `container`. It is False if tt-model is in another PID namespace than the engine."""
    return container in read_host_file(Path(f"/proc/{pid}/cgroup"))


def has_open_file(pid: int, path: Path) -> bool:
    """Return whether the process `pid` has a descriptor of `path`."""
    with suppress_and_log(OSError):
        expected_status = path.stat()
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress_and_log(OSError):
                if os.path.samestat(descriptor.stat(), expected_status):
                    return True
    return False
