"""Expected failures. Each has a cause and a fix, and only `cli` prints them."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress  # noqa: TID251
from typing import Any
lazy import difflib
lazy import logging

_URL_CREDENTIALS = r"(?<=://)(?!USER:)[^/\s@]*:[^/\s@]*@"
_MAX_SUGGESTIONS = 3


class Error(Exception):
    """A failure that the user can fix. `cause` says what happened, `fix` what to do, and `evidence` has details."""

    def __init__(self, cause: str, fix: str, evidence: Sequence[str] = ()) -> None:
        self.cause = _remove_credentials(cause)
        self.fix = _remove_credentials(fix)
        self.evidence = tuple(map(_remove_credentials, evidence))
        super().__init__(self.cause, self.fix, self.evidence)

    def __str__(self) -> str:
        return "\n".join((self.cause, *self.evidence, self.fix))


class UsageError(Error):
    """An argument or option is invalid, whatever the state of the machine."""


class InvalidFileError(Error):
    """A manifest, recipe, stack file or other file that the user or a remote supplies is invalid."""


class UnsupportedFormatError(Error):
    """A file has a format that only a later release reads, so it must not be replaced."""


class NotInstalledError(Error):
    """The package, or the requested version of it, is not installed."""


class ProfileNotFoundError(Error):
    """The package has no profile of that name, or several with that hardware label."""


class UnsupportedModelError(Error):
    """The repo has no model that tt-model can serve, or none that fits the requested quantisation or runtime."""


class RemoteNotFoundError(Error):
    """A remote responded that it has no such repo, revision or file, or none that the caller may read."""


class RemoteFileNotFoundError(RemoteNotFoundError):
    """The package exists and can be read, but it does not have this file."""


class RemoteUnavailableError(Error):
    """A remote gave no usable response even after retries, or the network is disabled."""


class AuthenticationError(Error):
    """A token or login is missing, invalid or not sufficient for the operation."""


class TrustPolicyError(Error):
    """The trust policy rejects the package."""


class IntegrityError(Error):
    """A file, image or record is corrupt, or does not match its checksum."""


class StorageError(Error):
    """A local file or directory cannot be read or written."""


class DiskSpaceError(StorageError):
    """A disk does not have enough free space."""


class IncompatibleHostError(Error):
    """The host lacks the hardware, driver or permission that the profile needs."""


class DeviceBusyError(Error):
    """The host has enough chips, but they are in use."""

    is_confirmed = True
    """False while the other reservation may still be withdrawn."""


class PortInUseError(Error):
    """Another server or program has the port."""


class EngineError(Error):
    """The container engine is unavailable, or it rejected a request."""


class ServerStateError(Error):
    """No server matches, or the server's state or settings do not allow the operation."""


class StartupError(Error):
    """A server exited, logged a fatal error or timed out before it was ready."""


class InferenceError(Error):
    """A request to a model server failed."""


class BuildError(Error):
    """A package's image could not be built."""


class UploadError(Error):
    """The Hub or a registry rejected a push."""


class ExportError(Error):
    """The package or stack cannot be exported in the requested format."""


class ConflictError(Error):
    """Another command, a running server or the destination's content conflicts with the operation."""


class suppress_and_log(suppress):  # noqa: N801
    """Suppress exceptions like `contextlib.suppress`, and log them so that `--verbose` shows them."""

    def __exit__(self, error_type: Any, error: Any, traceback: Any) -> bool:
        is_suppressed = bool(super().__exit__(error_type, error, traceback))
        if is_suppressed:
            reason = error.cause if isinstance(error, Error) else error
            logger = logging.getLogger(traceback.tb_frame.f_globals["__name__"])
            logger.debug("Ignored %s: %s", error_type.__name__, reason)
        return is_suppressed


def check_format(document: object, max_format: int, source: object) -> None:
    """Raise `UnsupportedFormatError` unless the `format` of the JSON `document` is from 1 to `max_format`."""
    if not isinstance(document, dict):
        return
    format_version = document.get("format", max_format)
    if format_version not in range(1, max_format + 1):
        is_number = isinstance(format_version, int)
        fix = "Upgrade tt-model." if is_number else "Its `format` must be a number, without quotes."
        raise UnsupportedFormatError(f"{source} has format {format_version!r}; this tt-model reads {max_format}", fix)


def read_if_valid[Result](read: Callable[[], Result]) -> Result | None:
    """Return `read()`, or None if the remote's file is absent or invalid. An unavailable remote still raises."""
    try:
        return read()
    except RemoteUnavailableError, UnsupportedFormatError:
        raise
    except Error:
        return None


def format_suggestions(text: str, candidates: Iterable[str]) -> str:
    """Return a question that names the close or partial matches of `text`, and a space. It is empty without any."""
    names_by_lowercase = {name.lower(): name for name in candidates}
    matches = difflib.get_close_matches(text.lower(), names_by_lowercase, n=_MAX_SUGGESTIONS)
    if not matches and len(text) > 2:
        matches = [name for name in names_by_lowercase if text.lower() in name][:_MAX_SUGGESTIONS]
    if not matches:
        return ""
    return f"Did you mean {' or '.join(f'`{names_by_lowercase[name]}`' for name in matches)}? "


def _remove_credentials(text: object) -> str:
    """A URL from the user's settings may contain a password."""
    return re.sub(_URL_CREDENTIALS, "", str(text))
