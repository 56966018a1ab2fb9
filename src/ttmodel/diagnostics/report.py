"""The result of `doctor`. The fields are those of its JSON."""

from dataclasses import dataclass
from typing import Literal, Self

from ttmodel.errors import Error

type CheckState = Literal["ok", "warning", "problem"]


@dataclass(frozen=True)
class CheckResult:
    """The outcome of one check."""

    name: str
    state: CheckState
    detail: str
    fix: str | None = None

    @classmethod
    def from_error(cls, name: str, error: Error, state: CheckState = "problem") -> Self:
        """Return the result of a check that failed with `error`."""
        return cls(name, state, error.cause, error.fix)


@dataclass(frozen=True)
class DeviceReport:
    """One device node, and who uses it."""

    id: int
    arch: str
    card: str
    chips: int
    board: str
    firmware: str | None
    holders: list[str]
    pci_address: str | None
    uuid: str | None
    memory_bytes: int | None
    """The memory of each chip."""


@dataclass(frozen=True)
class DoctorReport:
    """All checks and devices."""

    checks: list[CheckResult]
    devices: list[DeviceReport]
