"""Parses `tt-stack.yaml` into a `StackSpec`, or raises an error with the position of each invalid field."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ttmodel.stacks.spec.check import find_stack_problems
from ttmodel.stacks.spec.listen import DEFAULT_LISTEN, parse_listen
from ttmodel.validation import schema
from ttmodel.validation.diagnostics import DiagnosticsError
from ttmodel.validation.yaml_parser import parse_yaml

STACK_FILE = "tt-stack.yaml"
FIX = "Fix the stack file, then run the command again."
DEFAULT_UNHEALTHY_AFTER_SECONDS = 120.0


@dataclass(frozen=True)
class ModelSpec:
    """One entry of a stack file's `models`."""

    name: str
    package: str
    """The package as it is written in the file."""
    profile: str | None = None
    replicas: int = 1
    args: tuple[str, ...] = ()
    env: Mapping[str, str | None] = field(default=frozendict(), repr=False)
    """A name without a value is read from the user's environment, as a secret."""
    image: str | None = None
    runtime: str | None = None

    @property
    def lock_key(self) -> str:
        """The key in the lock file. It includes the image, because two models may serve one plain model differently."""
        choices = {"image": self.image, "runtime": self.runtime}
        return " ".join((self.package, *(f"{key}={value}" for key, value in choices.items() if value)))


@dataclass(frozen=True)
class StackSpec:
    """The contents of a stack file."""

    name: str
    address: str
    port: int
    api_keys: str | None
    """The path of the keys file as it is written in the file."""
    unhealthy_after: float
    models: Mapping[str, ModelSpec]


def parse_stack(data: bytes, source: str, directory_name: str) -> StackSpec:
    """Parse a stack file in the directory `directory_name`, which provides the default stack name.

    Raises `Invalid` with every problem that can be found without reading another file.
    """
    parsed = parse_yaml(data, source, FIX)
    document = _normalize_document(parsed.value)
    diagnostics = [*parsed.duplicate_keys, *map(parsed.locate, find_stack_problems(document))]
    if diagnostics:
        raise DiagnosticsError(source, diagnostics, FIX)
    listen = parse_listen(document.get("listen", DEFAULT_LISTEN))
    assert listen
    return StackSpec(
        name=document.get("name") or get_default_name(directory_name),
        address=str(listen.address),
        port=listen.port,
        api_keys=document.get("api_keys"),
        unhealthy_after=float(document.get("unhealthy_after", DEFAULT_UNHEALTHY_AFTER_SECONDS)),
        models={name: _parse_model(name, settings) for name, settings in document["models"].items()},
    )


def get_default_name(directory_name: str) -> str:
    """Return the name of a stack whose file is in `directory_name` and has no `name`."""
    return re.sub("[^A-Za-z0-9_.-]", "-", directory_name).lstrip("_.-")[:63] or "stack"


def _parse_model(name: str, settings: Mapping[str, Any]) -> ModelSpec:
    return ModelSpec(
        name=name,
        package=settings["package"],
        profile=settings.get("profile"),
        replicas=int(settings.get("replicas", 1)),
        args=tuple(settings.get("args", ())),
        env=settings.get("env", {}),
        image=settings.get("image"),
        runtime=settings.get("runtime"),
    )


def _normalize_document(document: Any) -> Any:
    stack_schema = schema.load_schema("stack")
    document = _normalize_settings(document, stack_schema["properties"])
    if not isinstance(document, dict) or not isinstance(document.get("models"), dict):
        return document
    model_properties = stack_schema["$defs"]["model"]["properties"]
    document["models"] = {
        name: _normalize_settings({} if settings is None else settings, model_properties)
        for name, settings in document["models"].items()
    }
    return document


def _normalize_settings(value: Any, properties: Mapping[str, Any]) -> Any:
    """Return `value` without the schema `properties` that are null, and with numeric ones parsed, even if quoted."""
    if not isinstance(value, dict):
        return value
    settings = {key: item for key, item in value.items() if item is not None or key not in properties}
    for key, rule in properties.items():
        if rule.get("type") not in ("integer", "number"):
            continue
        text = str(settings.get(key))
        if re.fullmatch(r"[-+]?[0-9][0-9_]{0,17}(\.[0-9]{1,17})?", text):
            digits = text.replace("_", "")
            settings[key] = float(digits) if "." in digits else int(digits)
    return settings
