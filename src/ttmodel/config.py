"""The user's `config.yaml`, which contains the persistent settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ttmodel.errors import InvalidFileError
from ttmodel.settings import Settings
from ttmodel.utils.filesystem import read_limited
from ttmodel.validation import schema
from ttmodel.validation.diagnostics import DiagnosticsError
from ttmodel.validation.yaml_parser import parse_yaml

CONFIG_FILE = "config.yaml"
FIX = "Fix the file or remove it, then run the command again."


@dataclass(frozen=True)
class Config:
    """The contents of `config.yaml`."""

    images: Mapping[str, str] = frozendict()
    """Maps the name of a default image to the reference that replaces it."""


def read_config(settings: Settings) -> Config:
    """Return the user's configuration, or the defaults if the file is missing or empty."""
    path = settings.config_directory / CONFIG_FILE
    try:
        data = read_limited(path)
    except FileNotFoundError, NotADirectoryError:
        return Config()
    except OSError as error:
        raise InvalidFileError(f"{path} cannot be read: {error.strerror}", FIX) from None
    try:
        parsed = parse_yaml(data, str(path), FIX)
    except DiagnosticsError as error:
        if error.diagnostics[0].message == "the file is empty":
            return Config()
        raise
    document = {} if parsed.value is None else parsed.value
    diagnostics = [*parsed.duplicate_keys, *map(parsed.locate, schema.find_problems(document, "config"))]
    if diagnostics:
        raise DiagnosticsError(str(path), diagnostics, FIX)
    images: Mapping[str, Any] = document.get("images") or {}
    return Config({name: reference for name, reference in images.items() if reference})
