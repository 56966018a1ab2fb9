"""The labels on our containers. The `tt` CLI and other users' tt-model read them, so they must stay stable."""

from ttmodel.manifest.hardware import VENDORS

NAME = "org.tenstorrent.tt-model"
REPO = f"{NAME}.repo"
PROFILE = f"{NAME}.profile"
INSTANCE = f"{NAME}.instance"
DEVICES = f"{NAME}.devices"
"""Tenstorrent node numbers, such as `0,1`."""

FORMAT = f"{NAME}.format"
OTHER_DEVICES = f"{NAME}.{{vendor}}-devices"
"""The numbers in the nodes' paths. For NVIDIA they are the device minors, not the indexes of nvidia-smi."""
HOST_ROOT = f"{NAME}.host-root"
"""The root of the recorded host that has the devices, or `/` for the real host."""
OWNER = f"{NAME}.owner"
PORT = f"{NAME}.port"
CACHE = f"{NAME}.cache"
SETTINGS = f"{NAME}.settings"
SECRETS = f"{NAME}.secrets"
"""The names of the variables whose values are never shown."""
REQUEST = f"{NAME}.request"
"""The options that created the server, as JSON. The values of secrets are only in the container's environment."""
REVISION = f"{NAME}.revision"
KIND = f"{NAME}.kind"
READY_LINE = f"{NAME}.ready-line"
HEALTH = f"{NAME}.health"
"""The path on which a 200 means ready. If the container has no ready line, nothing else does."""
RESET = f"{NAME}.reset"
"""The path of `tt-smi` in the image, if it is not on the PATH."""
REPLACES = f"{NAME}.replaces"
"""The id of a stopped server that is kept, with its settings, until this one is ready."""
STACK = f"{NAME}.stack"
STACK_DIRECTORY = f"{NAME}.stack-folder"
"""The directory that contains the stack's state."""
MODEL = f"{NAME}.stack-model"
RESERVATION = f"{NAME}.hold"
"""Marks a container that only reserves chips and ports. It names the command that the reservation lasts for."""
RESERVED_PORTS = f"{NAME}.held-ports"
CREATOR = f"{NAME}.creator"
"""The liveness token of the command that will start the container. Until then, it reserves the devices and port."""


def get_devices_label(vendor: str) -> str:
    """Return the name of the label that lists a container's devices of `vendor`."""
    return DEVICES if vendor == "tenstorrent" else OTHER_DEVICES.format(vendor=vendor)


OPTIONAL = {
    INSTANCE,
    SECRETS,
    REVISION,
    HEALTH,
    RESET,
    REPLACES,
    STACK,
    STACK_DIRECTORY,
    MODEL,
    RESERVATION,
    RESERVED_PORTS,
    CREATOR,
    *map(get_devices_label, VENDORS.values()),
}
"""The labels that only some containers have."""
