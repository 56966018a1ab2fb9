"""Decides whether a failed Xet upload falls back to LFS or is retried over Xet."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import httpx2
from huggingface_hub import CommitOperationAdd, constants

from ttmodel.errors import UploadError
from ttmodel.transfer.retry import RetryableError

NETWORK_FIX = "Check the network, HTTPS_PROXY and SSL_CERT_FILE, then push again. A Xet V2 repo accepts no LFS upload."
TOKEN_FIX = "Run `tt-model login` with a token that can write to the repo, or set HF_TOKEN to one. Then push again."


class XetUploads:
    """The uploads to one repo. Xet has its own HTTP client, which lacks some of tt-model's CA and proxy settings."""

    def __init__(self, repo_id: str) -> None:
        self._repo_id = repo_id
        self._use_lfs = False

    @contextmanager
    def handle_failures(self, additions: Sequence[CommitOperationAdd]) -> Iterator[None]:
        """Wrap one attempt to upload `additions`, and raise `RetryableError` if Xet fails in it."""
        disabled_by_user = constants.HF_HUB_DISABLE_XET
        constants.HF_HUB_DISABLE_XET = disabled_by_user or self._use_lfs
        try:
            yield
        except httpx2.HTTPError:  # The library's error for a response of the Hub is also an OSError.
            raise
        except ValueError as error:
            if disabled_by_user and "Xet V2" in str(error):
                raise UploadError(
                    f"{self._repo_id} is a Xet V2 repo, which accepts large files only over Xet",
                    "Unset HF_HUB_DISABLE_XET, then push again.",
                ) from error
            raise
        except (RuntimeError, OSError) as error:
            if constants.HF_HUB_DISABLE_XET:
                raise
            # The library has no public attribute for the upload mode that the Hub chose.
            if any(addition._upload_mode == "xet" for addition in additions):
                fix = TOKEN_FIX if _is_token_rejected(error) else NETWORK_FIX
                raise RetryableError(_describe_failure(error), fix=fix) from error
            self._use_lfs = True
            raise RetryableError(f"{_describe_failure(error)}, so the upload falls back to LFS", delay=0) from error
        finally:
            constants.HF_HUB_DISABLE_XET = disabled_by_user


def _is_token_rejected(error: Exception) -> bool:
    """hf_xet raises `PermissionError` for an expired token or link, but `ConnectionError` for an HTTP 401 or 403."""
    has_status = any(status in str(error) for status in ("(401 Unauthorized)", "(403 Forbidden)"))
    return has_status or isinstance(error, PermissionError)


def _describe_failure(error: Exception) -> str:
    """Name the cause without the message of hf_xet, which may contain a signed URL."""
    if isinstance(error, TimeoutError):
        return "Xet timed out"
    if _is_token_rejected(error):
        return "the Xet token was rejected"
    return f"Xet failed ({type(error).__name__})"
