"""Properties of a container that follow from its configuration and its times, without its labels."""

from ttmodel.engine.containers import Container
from ttmodel.launch.host_info import DeviceNode, HostInfo

FIRST_START_SECONDS = 30
"""A container that started later than this after its creation may have run before."""
LOG_END_LAG_SECONDS = 0.05
"""The engine may timestamp a run's last lines this long after the run has ended."""
LOG_START_LAG_SECONDS = 0.25
"""The engine may timestamp a run's first lines this long before the start that it records."""


def get_log_start(container: Container, *, is_supervised: bool) -> float:
    """Return the Unix time at which the log of the current run begins, or 0 if there was no previous run."""
    if 0 < container.finished < container.started:
        return max(container.started - 1, container.finished + LOG_END_LAG_SECONDS)
    # Once it has exited, the engine reports only its own restarts, and not those of a gateway or a user.
    may_have_restarted = is_supervised or container.started - container.created > FIRST_START_SECONDS
    if container.started and (container.restarts or may_have_restarted):
        return container.started - LOG_START_LAG_SECONDS
    return 0


def is_chip_locked(container: Container, host_info: HostInfo, node: DeviceNode) -> bool:
    """Return whether UMD locks a Tenstorrent `node`. With the host's IPC namespace, it locks every visible chip."""
    paths = (*container.devices, *container.mounts)
    device_paths = (path for path in paths if path.is_relative_to(host_info.root / "dev"))
    return container.shares_ipc and (container.privileged or any(map(node.path.is_relative_to, device_paths)))


def is_device_requested(container: Container, vendor: str, node: DeviceNode) -> bool:
    """Return whether the container requests `node` from the runtime of `vendor`."""
    requested = container.gpus
    if vendor == "gaudi":
        requested = tuple(container.env.get("HABANA_VISIBLE_DEVICES", "").split(","))
    return not {"all", str(node.id), node.selector or "all", *node.cdi_names}.isdisjoint(requested)
