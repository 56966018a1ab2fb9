"""Progress as data. Services emit these events, and `cli` renders them as bars, plain lines or NDJSON."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Literal


@dataclass(frozen=True)
class Event:
    """The base class of all events."""

    package: str | None = field(default=None, kw_only=True)
    """The id of the package that the event is about, once that is known."""


@dataclass(frozen=True)
class StepEvent(Event):
    """A stage of the work began or ended. Steps with different keys may overlap."""

    key: str
    state: Literal["start", "done", "fail"]
    label: str
    detail: str = ""


@dataclass(frozen=True)
class ProgressEvent(Event):
    """The number of bytes that have been transferred, and the number that the command has to transfer."""

    done: int
    total: int


@dataclass(frozen=True)
class MessageEvent(Event):
    """A message for the user."""

    text: str
    warning: bool = False


@dataclass(frozen=True)
class LogEvent(Event):
    """One line that a container or a build printed."""

    text: str
    is_requested: bool = False
    """Whether the user asked to see it. Other lines are for --verbose."""


@dataclass(frozen=True)
class ContainerStartedEvent(Event):
    """The container runs; its server may still be starting."""

    container: str
    endpoint: str


EventHandler = Callable[[Event], None]
"""Receives events, from any thread."""


def ignore_event(event: Event) -> None:
    """Discard `event`. This is the `EventHandler` of a caller that does not want events."""


type EventTransform = Callable[[Event], Event | None]
"""Returns the event to pass on, or None to drop it."""

_transforms: ContextVar[tuple[EventTransform, ...]] = ContextVar("event_transforms", default=())


class Reporter:
    """Sends the events of all services to one handler.

    `scope`, `intercept` and `mute` apply to the current context, which the thread pool copies into its tasks.
    """

    def __init__(self, handler: EventHandler = ignore_event) -> None:
        self._handler = handler

    def emit(self, event: Event) -> None:
        """Pass `event` through the active transforms, the innermost first, and then to the handler."""
        for transform in reversed(_transforms.get()):
            transformed_event = transform(event)
            if transformed_event is None:
                return
            event = transformed_event
        self._handler(event)

    def info(self, text: str) -> None:
        """Emit a message."""
        self.emit(MessageEvent(text))

    def warn(self, text: str) -> None:
        """Emit a warning."""
        self.emit(MessageEvent(text, warning=True))

    @contextmanager
    def step(self, key: str, label: str) -> Iterator[None]:
        """Emit the start of a step, and its end or failure when the block exits."""
        self.emit(StepEvent(key, "start", label))
        try:
            yield
        except BaseException:
            self.emit(StepEvent(key, "fail", label))
            raise
        self.emit(StepEvent(key, "done", label))

    @contextmanager
    def intercept(self, transform: EventTransform) -> Iterator[None]:
        """Apply `transform` to each event that is emitted in the block."""
        with _transforms.set((*_transforms.get(), transform)):
            yield

    def scope(self, package_id: str) -> AbstractContextManager[None]:
        """Name `package_id` in each event of the block that names no package."""
        return self.intercept(lambda event: replace(event, package=event.package or package_id))

    def mute(self) -> AbstractContextManager[None]:
        """Drop the events of the block."""
        return self.intercept(lambda _: None)
