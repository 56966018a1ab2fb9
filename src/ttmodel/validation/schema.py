"""Validates a document against one of the JSON Schemas in `schemas/`, and converts the errors to messages."""

import functools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import islice
from typing import Any

lazy from jsonschema import Draft202012Validator, ValidationError
lazy from referencing import Registry, Resource

from ttmodel.errors import InvalidFileError, format_suggestions
from ttmodel.utils import resources
from ttmodel.utils.formatting import format_list

MANIFEST_SCHEMA = "manifest.schema.json"
"""Other schemas refer to it by this name, which an editor can follow."""
MAX_DISPLAYED_PROBLEMS = 20
MAX_ERRORS = 1000
SHARED_SCHEMAS = ("manifest", "bench", "qualify")
"""The schemas that others refer to."""
TYPE_NAMES = {
    "array": "a list",
    "boolean": "true or false",
    "integer": "a whole number",
    "null": "null",
    "number": "a number",
    "object": "a map",
    "string": "text",
}


_BOUND_PHRASES = {"minimum": "at least", "exclusiveMinimum": "more than", "maximum": "at most"}

FieldPath = tuple[str | int, ...]


class ProblemCode(Enum):
    """The category of a `Problem`, for callers that reword or filter problems."""

    INVALID = auto()
    UNKNOWN_KEY = auto()
    MISSING = auto()
    REQUIRED_BY_KIND = auto()
    NOT_ONE_ORIGIN = auto()
    NOT_IN_IMAGE = auto()


@dataclass(frozen=True)
class Problem:
    """A validation error in the field at `path`."""

    path: FieldPath
    message: str
    code: ProblemCode = ProblemCode.INVALID
    key: str | None = None
    """The invalid key, if the problem is with one of the keys of the map at `path`."""

    @property
    def field(self) -> str:
        parts = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in self.path)
        return "".join(parts).removeprefix(".") or "the document"

    def __str__(self) -> str:
        return f"{self.field}: {self.message}"


def make_missing_problem(path: FieldPath, advice: str = "") -> Problem:
    """Return the problem of a required field that is missing."""
    return Problem(path, f"is missing. {advice}" if advice else "is missing", ProblemCode.MISSING)


def make_required_by_kind_problem(path: FieldPath, kind: str, advice: str = "") -> Problem:
    """Return the problem of a missing field that the server kind `kind` requires."""
    return Problem(path, f"is missing. The kind {kind} requires it. {advice}".strip(), ProblemCode.REQUIRED_BY_KIND)


@functools.cache
def load_schema(name: str) -> dict[str, Any]:
    """Return the schema `schemas/NAME.schema.json`. The result is cached, and must not be modified."""
    schema: dict[str, Any] = json.loads(resources.read_text(f"schemas/{name}.schema.json"))
    return schema


def build_standalone_schema(name: str) -> dict[str, Any]:
    """Return the schema `name` as a single document for an editor, with the manifest's schema embedded."""
    embedded_prefix = '"#/$defs/manifest/'
    schema: dict[str, Any] = json.loads(json.dumps(load_schema(name)).replace(f'"{MANIFEST_SCHEMA}#/', embedded_prefix))
    manifest = json.loads(json.dumps(load_schema("manifest")).replace('"#/', embedded_prefix))
    manifest["$defs"]["measurement"] = {}  # It refers to further schemas, and a recipe has no results.
    schema["$defs"]["manifest"] = {key: manifest[key] for key in ("properties", "$defs")}
    return schema


def matches_definition(definition: str, value: str) -> bool:
    """Return whether `value` matches the pattern of a manifest schema `definition`, such as `repo` or `revision`."""
    return re.search(load_schema("manifest")["$defs"][definition]["pattern"], value) is not None


def find_problems(document: object, schema: str) -> list[Problem]:
    """Return the distinct problems of `document` under the schema named `schema`, from at most `MAX_ERRORS` errors."""
    registry = Registry().with_resources(
        (uri, Resource.from_contents(load_schema(name)))
        for name in SHARED_SCHEMAS
        for uri in (f"urn:tt-model:{name}", f"{name}.schema.json")
    )
    errors = Draft202012Validator(load_schema(schema), registry=registry).iter_errors(document)
    problems = [*_convert_error(error) for error in islice(errors, MAX_ERRORS)]
    return list(dict.fromkeys(problems))


def validate_document(document: object, schema: str, source: str, fix: str) -> None:
    """Raise an `Error` that names `source` if `document` is invalid under the schema named `schema`."""
    raise_for_problems(find_problems(document, schema), source, fix)


def raise_for_problems(problems: Sequence[Problem], source: str, fix: str) -> None:
    """Raise one `Error` for all the `problems` of the document `source`, if there are any."""
    if len(problems) == 1:
        raise InvalidFileError(f"{source}: {problems[0]}", fix)
    if problems:
        evidence = [str(problem) for problem in problems[:MAX_DISPLAYED_PROBLEMS]]
        raise InvalidFileError(f"{source} has {len(problems)} problems", fix, evidence)


def format_value(value: object) -> str:
    """Return `value` as JSON for a message, truncated to 60 characters."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 60 else text[:57] + "..."


def _convert_error(error: ValidationError) -> Iterator[Problem]:
    """Yield the problems that `error` reports. An error about keys gives one problem for each key."""
    path = tuple(error.absolute_path)
    rule: Any = error.validator_value
    schema: Any = error.schema
    value: Any = error.instance
    match error.validator:
        case "required":
            for key in rule:
                if key not in value:
                    yield make_missing_problem((*path, key))
        case "additionalProperties":
            known_keys = list(schema.get("properties", ()))
            for key in value:
                if key not in known_keys:
                    message = f"is not a known key. {format_suggestions(str(key), known_keys)}"
                    yield Problem((*path, str(key)), message.strip(), ProblemCode.UNKNOWN_KEY)
        case "pattern" if list(error.schema_path)[-2:-1] == ["propertyNames"] and "description" in schema:
            yield Problem(path, _format_message(error), key=value)
        case _:
            yield Problem(path, _format_message(error))


def _format_message(error: ValidationError) -> str:
    """Return the message for an error about a single value."""
    rule: Any = error.validator_value
    schema: Any = error.schema
    value: Any = error.instance
    match error.validator:
        case "type":
            type_names = [rule] if isinstance(rule, str) else rule
            expected = " or ".join(TYPE_NAMES[name] for name in type_names)
            return f"must be {expected}, not {format_value(value)}"
        case "enum":
            choices = [choice for choice in rule if choice is not None]
            hint = format_suggestions(str(value), map(str, choices))
            return f"must be one of {format_list(choices)}, not {format_value(value)}. {hint}".strip()
        case "const":
            return f"must be {format_value(rule)}, not {format_value(value)}"
        case "pattern":
            expected = schema.get("description", f"like {rule}")
            return f"must be {expected}, not {format_value(value)}"
        case "minItems" | "minLength" | "minProperties" if rule == 1:
            return "must not be empty"
        case "maxItems" | "maxProperties":
            return f"must not have more than {rule} entries"
        case str(keyword) if keyword in _BOUND_PHRASES:
            return f"must be {_BOUND_PHRASES[keyword]} {rule}, not {format_value(value)}"
        case _:
            return error.message[:200]
