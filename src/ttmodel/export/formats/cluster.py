"""The user's options for a cluster."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from ttmodel.errors import UsageError
from ttmodel.launch.vendors import DeviceOverrides
from ttmodel.launch.workload import Workload
from ttmodel.manifest.cache_key import compute_fingerprint

MAX_NAME_LENGTH = 52
"""A name of this length is still a valid DNS label after a suffix is added."""
_LABEL_PATTERN = "[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
_NAME_PATTERN = f"(?=[a-z].{{0,{MAX_NAME_LENGTH - 1}}}$){_LABEL_PATTERN}"
_SUBDOMAIN_PATTERN = rf"(?=[^/]{{1,253}}(/|$)){_LABEL_PATTERN}(\.{_LABEL_PATTERN})*"
_NAME_FIX = "Use lower-case letters and digits, with `-` between them."


@dataclass(frozen=True)
class ClusterOptions:
    """The options of `export kubernetes`."""

    name: str | None = None
    namespace: str | None = None
    replicas: int = 1
    secret: str | None = None
    pull_secret: str | None = None
    storage_class: str | None = None
    volume_claim: str | None = None
    devices: DeviceOverrides = field(default_factory=DeviceOverrides)
    annotations: Mapping[str, str] = frozendict()
    runtime_class: str | None = None

    def validate(self) -> None:
        """Raise `UsageError` if a name is invalid in Kubernetes, or if two options conflict."""
        name_option_fix = f"{_NAME_FIX} Start with a letter, and use at most {MAX_NAME_LENGTH} characters."
        resource_pattern = rf"{_SUBDOMAIN_PATTERN}/[A-Za-z0-9]([A-Za-z0-9_.-]{{0,61}}[A-Za-z0-9])?"
        for option, value, pattern, fix in (
            ("--name", self.name, _NAME_PATTERN, name_option_fix),
            ("--namespace", self.namespace, _LABEL_PATTERN, _NAME_FIX),
            ("--secret", self.secret, _SUBDOMAIN_PATTERN, _NAME_FIX),
            ("--pull-secret", self.pull_secret, _SUBDOMAIN_PATTERN, _NAME_FIX),
            ("--storage-class", self.storage_class, _SUBDOMAIN_PATTERN, _NAME_FIX),
            ("--volume-claim", self.volume_claim, _SUBDOMAIN_PATTERN, _NAME_FIX),
            ("--runtime-class", self.runtime_class, _SUBDOMAIN_PATTERN, _NAME_FIX),
            (
                "--board",
                self.devices.board,
                _LABEL_PATTERN,
                "Use a `boardName` that `kubectl get resourceslices` shows.",
            ),
            ("--device-resource", self.devices.resource, resource_pattern, "Use a name like tenstorrent.com/chip."),
        ):
            if value is not None and not re.fullmatch(pattern, value):
                raise UsageError(f"{option} `{value}` is not a name that Kubernetes accepts", fix)
        if self.storage_class and self.volume_claim:
            raise UsageError("--storage-class cannot be used with --volume-claim", "Remove one of them.")
        if self.devices.board and self.devices.resource:
            raise UsageError("--board selects through DRA, but --device-resource replaces DRA", "Remove one of them.")

    def get_resource_name(self, workload: Workload) -> str:
        """Return `name`, or else a name that is derived from the package and the profile of `workload`."""
        if self.name:
            return self.name
        package = workload.package.lower()
        profile = workload.profile.name
        return _make_unique_label(f"{package.rpartition('/')[2]}-{profile}", [package, profile])


def get_stack_resource_name(stack: str, model: str) -> str:
    """Return STACK-MODEL if it is a valid name, or else a name that is derived from it."""
    name = f"{stack}-{model}"
    return name if re.fullmatch(_NAME_PATTERN, name) else _make_unique_label(name, [stack, model])


def _make_unique_label(text: str, original: list[str]) -> str:
    """Return `text` as a DNS label. That loses case and punctuation, so a fingerprint of `original` is appended."""
    label = re.sub("[^a-z0-9]+", "-", text.lower()).strip("-")
    if not label[0].isalpha():
        label = f"model-{label}"
    return f"{label[: MAX_NAME_LENGTH - 9].rstrip('-')}-{compute_fingerprint(original)[:8]}"
