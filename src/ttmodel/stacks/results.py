"""The results of `up`, `down` and `stop`. Their fields are the keys of the commands' JSON."""

from collections.abc import Iterable
from dataclasses import dataclass

lazy from ttmodel.servers.stopper import StopResult


@dataclass(frozen=True)
class ModelSummary:
    """The package version and profile that one model of a stack runs."""

    name: str
    package: str
    revision: str | None
    profile: str
    replicas: int


@dataclass(frozen=True)
class StepSummary:
    """One step of a stack's plan."""

    action: str
    model: str
    replica: str | None
    """The name of the existing replica that the step applies to."""
    devices: tuple[int, ...]
    in_place: bool


@dataclass(frozen=True)
class UpResult:
    """The models of a stack, and the steps that `up` has run or that a dry run has planned."""

    name: str
    endpoint: str
    models: list[ModelSummary]
    steps: list[StepSummary]
    bytes_to_fetch: int
    requires_key: bool


class DownResults(list["StopResult"]):
    """The replicas that `down` has stopped. `was_up` is False if the stack `stack_name` was not running."""

    def __init__(self, results: Iterable[StopResult], *, stack_name: str, was_up: bool) -> None:
        super().__init__(results)
        self.stack_name = stack_name
        self.was_up = was_up


class StopResults(list["StopResult"]):
    """The servers that `stop` has stopped. `stack_names` lists the stacks that `stop --all` has taken down."""

    def __init__(self, results: Iterable[StopResult], *, stack_names: Iterable[str] = ()) -> None:
        super().__init__(results)
        self.stack_names = tuple(stack_names)
