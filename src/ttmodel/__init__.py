"""A package manager for served models. What `__all__` names is public; every module beneath is internal."""

from ttmodel._version import __version__
from ttmodel.errors import (
    AuthenticationError,
    BuildError,
    ConflictError,
    DeviceBusyError,
    DiskSpaceError,
    EngineError,
    Error,
    IncompatibleHostError,
    InferenceError,
    IntegrityError,
    InvalidFileError,
    NotInstalledError,
    PortInUseError,
    ProfileNotFoundError,
    RemoteNotFoundError,
    RemoteUnavailableError,
    ServerStateError,
    StartupError,
    StorageError,
    TrustPolicyError,
    UnsupportedFormatError,
    UnsupportedModelError,
    UsageError,
)
lazy from ttmodel.api import Package, pull, serve, stop
lazy from ttmodel.client import Client
lazy from ttmodel.evaluation.reports import BenchResult, BenchRow, QualifyResult
lazy from ttmodel.events import ContainerStartedEvent, Event, LogEvent, MessageEvent, ProgressEvent, StepEvent
lazy from ttmodel.packages.results import PackageSummary, PullPreview, PullResult
lazy from ttmodel.servers.handles import RunningServer
lazy from ttmodel.servers.status import ServerStatus as Server
lazy from ttmodel.servers.stopper import StopResult
lazy from ttmodel.stacks.results import UpResult

__all__ = [
    "AuthenticationError",
    "BenchResult",
    "BenchRow",
    "BuildError",
    "Client",
    "ConflictError",
    "ContainerStartedEvent",
    "DeviceBusyError",
    "DiskSpaceError",
    "EngineError",
    "Error",
    "Event",
    "IncompatibleHostError",
    "InferenceError",
    "IntegrityError",
    "InvalidFileError",
    "LogEvent",
    "MessageEvent",
    "NotInstalledError",
    "Package",
    "PackageSummary",
    "PortInUseError",
    "ProfileNotFoundError",
    "ProgressEvent",
    "PullPreview",
    "PullResult",
    "QualifyResult",
    "RemoteNotFoundError",
    "RemoteUnavailableError",
    "RunningServer",
    "Server",
    "ServerStateError",
    "StartupError",
    "StepEvent",
    "StopResult",
    "StorageError",
    "TrustPolicyError",
    "UnsupportedFormatError",
    "UnsupportedModelError",
    "UpResult",
    "UsageError",
    "__version__",
    "pull",
    "serve",
    "stop",
]
