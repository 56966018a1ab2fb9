"""Chooses the profile that fits a host, and the devices that a launch gets."""

from collections.abc import Iterable, Sequence

from ttmodel.errors import DeviceBusyError, Error, IncompatibleHostError, UsageError
from ttmodel.launch.host_info import DeviceNode, DeviceUser, HostInfo
from ttmodel.launch.vendors import make_missing_gpu_error, make_missing_node_error
from ttmodel.manifest.model import Manifest
from ttmodel.manifest.profiles import Profile
from ttmodel.utils.formatting import format_count, format_list


def describe_accelerators(host_info: HostInfo) -> str:
    """Return the host's chip counts for a message, such as `4 blackhole chips`."""
    archs = dict.fromkeys(node.arch for node in host_info.nodes)
    return format_list(format_count(host_info.count_chips(arch), f"{arch} chip") for arch in archs) or "no accelerator"


def can_run_profile(host_info: HostInfo, arch: str, profile: Profile) -> bool:
    """Return whether the host has enough chips of `arch` for `profile`, free or not."""
    return profile.chips <= host_info.count_chips(arch)


def choose_profile(
    manifest: Manifest, host_info: HostInfo, requested: str | None, device_ids: Sequence[int] | None = None
) -> tuple[Profile, str | None]:
    """Return the profile to serve, and a message if it replaces a default profile that does not fit.

    Raises `Error` if the `requested` profile does not fit, or if no profile fits.
    """
    preferred = manifest.get_profile(requested)
    nodes = host_info.get_nodes(manifest.arch)
    if preferred.chips and not nodes:
        raise _make_wrong_arch_error(manifest, host_info)
    has_selection = bool(device_ids and preferred.chips)
    if has_selection:
        nodes = _get_nodes_by_id(host_info, manifest.arch, device_ids or ())
    chip_count = _count_chips(nodes)
    candidates = [profile for profile in manifest.profiles if profile.chips <= chip_count]
    exact_matches = [profile for profile in candidates if profile.chips == chip_count]
    if has_selection and not requested and exact_matches:
        candidates = exact_matches
    if preferred in candidates:
        return preferred, None
    capacity = f"--device-id names {chip_count}" if has_selection else f"this host has {chip_count}"
    cause = f"Profile `{preferred.name}` needs {format_count(preferred.chips, 'chip')}, but {capacity}"
    if not candidates:
        fix = "Name more devices." if has_selection else "No profile fits. Use a larger host, or a smaller package."
        raise IncompatibleHostError(cause, fix)
    largest = max(candidates, key=lambda profile: profile.chips)
    if requested:
        raise IncompatibleHostError(cause, f"`--profile {largest.name}` fits.")
    return largest, f"{cause}. Serving `{largest.name}`, the largest profile that fits"


def choose_nodes(
    host_info: HostInfo,
    arch: str,
    chips: int,
    device_users: Sequence[DeviceUser],
    device_ids: Sequence[int] | None = None,
) -> tuple[DeviceNode, ...]:
    """Return nodes with `chips` chips that none of `device_users` is using. `device_ids` selects specific nodes.

    Raises `DeviceBusyError` if the request can succeed once devices are released, and another `Error` if it cannot.
    """
    if not chips:
        if device_ids:
            raise UsageError("--device-id is given, but this package runs on the CPU", "Remove --device-id.")
        return ()
    if device_ids:
        nodes = _get_nodes_by_id(host_info, arch, device_ids)
        _check_selected_nodes(nodes, chips, device_users)
        return tuple(nodes)
    busy_ids = {user.node for user in device_users}
    nodes = _find_free_nodes(host_info, arch, chips, busy_ids)
    if nodes:
        return tuple(sorted(nodes, key=lambda node: node.id))
    if not _find_free_nodes(host_info, arch, chips, set()):
        raise IncompatibleHostError(
            f"This host's boards do not add up to {format_count(chips, 'chip')}",
            "Name the devices with --device-id.",
        )
    free_count = _count_chips(node for node in host_info.get_nodes(arch) if node.id not in busy_ids)
    if free_count < chips:
        reason = f"only {free_count} of {host_info.count_chips(arch)} are free"
    else:
        reason = "the free ones are not on whole boards"
    alternative = ", or choose a smaller --profile" if free_count else ""
    raise _make_busy_error(f"The profile needs {format_count(chips, 'chip')}, but {reason}", device_users, alternative)


def _count_chips(nodes: Iterable[DeviceNode]) -> int:
    return sum(node.chips for node in nodes)


def _check_selected_nodes(nodes: Sequence[DeviceNode], chips: int, device_users: Sequence[DeviceUser]) -> None:
    """Raise unless `nodes` are free and have `chips` chips. A single node may have more, as it cannot be split."""
    selected_count = _count_chips(nodes)
    if selected_count < chips or (selected_count > chips and len(nodes) > 1):
        raise UsageError(
            f"--device-id names {format_count(selected_count, 'chip')}, but the profile needs {chips}",
            "Name exactly that many chips, or choose another profile with --profile.",
        )
    selected_ids = {node.id for node in nodes}
    blocking_users = [user for user in device_users if user.node in selected_ids]
    if blocking_users:
        raise _make_busy_error("A device that --device-id names is in use", blocking_users, ", or name other devices")


def _find_free_nodes(host_info: HostInfo, arch: str, chips: int, busy_ids: set[int]) -> list[DeviceNode]:
    """Return free nodes with `chips` chips, or an empty list.

    Several chips are allocated as whole boards. For one chip, a board that is already partly in use is preferred.
    """
    free_nodes = [node for node in host_info.get_nodes(arch) if node.id not in busy_ids]
    boards = {node: tuple(host_info.get_board_nodes(node)) for node in free_nodes}
    free_boards = [board for board in dict.fromkeys(boards.values()) if set(board) <= set(free_nodes)]
    if chips == 1:
        return sorted(free_nodes, key=lambda node: (boards[node] in free_boards, len(boards[node]) * node.chips))[:1]
    selected: list[DeviceNode] = []
    for board in sorted(free_boards, key=_count_chips, reverse=True):
        if _count_chips(selected) + _count_chips(board) <= chips:
            selected += board
    return selected if _count_chips(selected) == chips else []


def _get_nodes_by_id(host_info: HostInfo, arch: str, device_ids: Sequence[int]) -> list[DeviceNode]:
    nodes_by_id = {node.id: node for node in host_info.get_nodes(arch)}
    for gpu in host_info.gpus_without_node:
        if gpu.arch == arch and gpu.id in device_ids:
            raise make_missing_gpu_error(gpu)
    unknown_ids = [number for number in device_ids if number not in nodes_by_id]
    if unknown_ids:
        raise IncompatibleHostError(
            f"This host has no {arch} device {format_list(unknown_ids)}",
            f"Its devices are: {format_list(nodes_by_id)}.",
        )
    return [nodes_by_id[number] for number in sorted(set(device_ids))]


def _make_busy_error(cause: str, device_users: Sequence[DeviceUser], alternative: str) -> DeviceBusyError:
    node_ids_by_user: dict[str, set[int]] = {}
    for user in device_users:
        node_ids_by_user.setdefault(user.description, set()).add(user.node)
    evidence = []
    for description, node_ids in node_ids_by_user.items():
        evidence.append(f"device {','.join(map(str, sorted(node_ids)))}: held by {description}")
    commands = dict.fromkeys(user.release_command for user in device_users if user.release_command)
    release_hints = "".join(f"`{command}` frees your chips. " for command in commands)
    error = DeviceBusyError(cause, f"{release_hints}Add --wait to wait for the chips{alternative}.", evidence)
    error.is_confirmed = all(user.is_confirmed for user in device_users)
    return error


def _make_wrong_arch_error(manifest: Manifest, host_info: HostInfo) -> Error:
    if manifest.arch in host_info.archs_without_node:
        return make_missing_node_error(host_info, manifest.arch)
    return IncompatibleHostError(
        f"{manifest.name} is built for {manifest.arch}, but this host has {describe_accelerators(host_info)}",
        "Use a package for this host's hardware. `pull` and `serve --print` work on any host.",
    )


def find_incompatibility(manifest: Manifest, host_info: HostInfo) -> str | None:
    """Return the reason why the host cannot serve `manifest`, or None.

    A pull only warns with it, because the package may be meant for another host.
    """
    try:
        choose_profile(manifest, host_info, None)
    except Error as error:
        return error.cause
    return None
