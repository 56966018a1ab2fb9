"""The helper's error type and log output."""

import os


class HelperError(Exception):
    """An expected error, which is logged without a traceback."""


def log_message(text: str) -> None:
    os.write(2, f"tt-model: {text}\n".encode(errors="backslashreplace"))
