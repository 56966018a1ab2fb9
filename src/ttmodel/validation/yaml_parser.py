"""Reads hand-written YAML within fixed limits.

YAML guesses types from spelling, which turns `3.10` into 3.1 and `no` into false. So a scalar is kept
as text, unless the caller says that its field may contain numbers or booleans.
"""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import yaml

from ttmodel.utils.formatting import decode_text
from ttmodel.validation.diagnostics import Diagnostic, DiagnosticsError
from ttmodel.validation.json_parser import MAX_BYTES
from ttmodel.validation.schema import FieldPath, Problem, ProblemCode

Position = tuple[int, int]

MAX_DEPTH = 32
MAX_VALUES = 50_000
_TAG_PREFIX = "tag:yaml.org,2002:"
_KNOWN_TAGS = {
    _TAG_PREFIX + name for name in ("map", "seq", "str", "null", "bool", "int", "float", "timestamp", "value")
}


@dataclass(frozen=True)
class Document:
    """A parsed YAML file, with the position of each key and scalar value."""

    value: Any
    """The content as JSON types, with aliases and merge keys expanded."""
    keys: Mapping[FieldPath, Position]
    values: Mapping[FieldPath, Position]
    duplicate_keys: tuple[Diagnostic, ...]
    """Keys that appear twice in one map. `value` contains the first of each."""

    def locate(self, problem: Problem) -> Diagnostic:
        """Return `problem` with its position: that of a scalar value, else of its key, else of the nearest parent."""
        path = problem.path
        if problem.key is not None and (*path, problem.key) in self.keys:
            return Diagnostic(*self.keys[(*path, problem.key)], problem.field, problem.message)
        if path in self.values and problem.code is not ProblemCode.UNKNOWN_KEY:
            return Diagnostic(*self.values[path], problem.field, problem.message)
        while path and path not in self.keys:
            path = path[:-1]
        return Diagnostic(*self.keys.get(path, (1, 1)), problem.field, problem.message)


def parse_yaml(data: bytes, source: str, fix: str, is_typed: Callable[[FieldPath], bool] = lambda _: False) -> Document:
    """Parse `data`, or raise an error that names `source` and has the fix `fix`.

    `is_typed` returns whether the scalar at a path may be a number or a boolean.
    """

    def create_error(line: int, message: str) -> DiagnosticsError:
        return DiagnosticsError(source, [Diagnostic(line, 1, None, message)], fix)

    if len(data) > MAX_BYTES:
        raise create_error(1, "the file is larger than 1 MB")
    try:
        text = decode_text(data)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise create_error(line, "this line is not valid UTF-8. Save the file as UTF-8.") from None
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        raise DiagnosticsError(source, [_diagnose_syntax_error(error, text)], fix) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise create_error(line, "this line contains a control character. Remove it and save as UTF-8.") from None
    except RecursionError:
        raise create_error(1, f"the file is nested more than {MAX_DEPTH} levels deep") from None
    except ValueError, OverflowError:
        raise create_error(1, "not valid YAML: an escape sequence is not a valid character") from None
    if root is None:
        raise create_error(1, "the file is empty")
    converter = _NodeConverter(source, fix, is_typed)
    value = converter.convert_node(root, (), 0)
    return Document(value, converter.keys, converter.value_positions, tuple(dict.fromkeys(converter.duplicate_keys)))


def _diagnose_syntax_error(error: yaml.MarkedYAMLError, text: str) -> Diagnostic:
    """Return the diagnostic for a syntax `error`.

    PyYAML often reports the line after the mistake, and does not point out tabs or no-break spaces.
    """
    mark: Any = error.problem_mark
    description = ", ".join(filter(None, (error.context, error.problem)))
    if error.context_mark and error.context_mark.line != mark.line:
        description += f" (it starts at line {error.context_mark.line + 1})"
    for line_number, line in list(enumerate(text.splitlines(), 1))[max(mark.line - 1, 0) : mark.line + 1]:
        if line.startswith("```"):
            return Diagnostic(
                line_number, 1, None, "not valid YAML: this is a Markdown code fence. Remove both fences."
            )
        whitespace = re.search(r"^ *\t|:\t|\xa0", line)
        if whitespace:
            kind = "no-break space" if whitespace[0] == "\xa0" else "tab"
            return Diagnostic(
                line_number, whitespace.end(), None, f"not valid YAML: this is a {kind}. Use ordinary spaces."
            )
        address = re.search(r"(?<=: )\[[0-9A-Fa-f:.]+\]:[0-9]+", line)
        if address:
            return Diagnostic(
                line_number, address.start() + 1, None, f'not valid YAML: write "{address[0]}", with the quotes.'
            )
    if isinstance(error, yaml.scanner.ScannerError) and text.startswith(":", mark.index):
        description += ". Check the indentation, and put text that contains `: ` in quotes."
    return Diagnostic(*_get_position(mark), None, f"not valid YAML: {description}")


def _get_position(mark: Any) -> Position:
    return mark.line + 1, mark.column + 1


class _NodeConverter:
    """Converts YAML nodes to JSON values, expanding aliases and merge keys within the size limits."""

    def __init__(self, source: str, fix: str, is_typed: Callable[[FieldPath], bool]) -> None:
        self.source = source
        self.fix = fix
        self.is_typed = is_typed
        self.value_count = 0
        self.character_count = 0
        self.keys: dict[FieldPath, Position] = {}
        self.value_positions: dict[FieldPath, Position] = {}
        self.duplicate_keys: list[Diagnostic] = []

    def convert_node(self, node: yaml.Node, path: FieldPath, depth: int) -> Any:
        self.count_node(node)
        if depth > MAX_DEPTH:
            self.reject_node(node, f"this is nested more than {MAX_DEPTH} levels deep, or contains itself")
        if node.tag not in _KNOWN_TAGS:
            self.reject_node(node, f"the tag `{node.tag}` is not supported. Put the value in quotes.")
        if path:
            self.keys.setdefault(path, _get_position(node.start_mark))
        if isinstance(node, yaml.MappingNode):
            return self.convert_mapping(node, path, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self.convert_node(item, (*path, index), depth + 1) for index, item in enumerate(node.value)]
        if node.tag == _TAG_PREFIX + "null":
            return None
        self.value_positions.setdefault(path, _get_position(node.start_mark))
        text = self.decode_scalar(node)
        if self.is_typed(path):
            return _convert_scalar(node.tag.removeprefix(_TAG_PREFIX), text)
        return text

    def convert_mapping(self, node: yaml.MappingNode, path: FieldPath, depth: int) -> dict[str, Any]:
        members: dict[str, Any] = {}
        inherited: dict[str, Any] = {}
        line_by_key: dict[str, int] = {}
        # Explicit keys come before merged ones, because only the first position recorded for a path is kept.
        for key_node, child in sorted(node.value, key=lambda pair: pair[0].tag == _TAG_PREFIX + "merge"):
            if not isinstance(key_node, yaml.ScalarNode):
                self.reject_node(key_node, "a key must be text. If a value starts with `{`, put it in quotes.")
            position = _get_position(key_node.start_mark)
            key = self.decode_scalar(key_node)
            if key in line_by_key:
                self.count_node(key_node)
                self.duplicate_keys.append(
                    Diagnostic(*position, None, f"the key `{key}` appears twice, first at line {line_by_key[key]}")
                )
                continue
            line_by_key[key] = position[0]
            if key_node.tag != _TAG_PREFIX + "merge":
                self.keys.setdefault((*path, key), position)
                members[key] = self.convert_node(child, (*path, key), depth + 1)
                continue
            parents = child.value if isinstance(child, yaml.SequenceNode) else [child]
            for parent in parents:
                if not isinstance(parent, yaml.MappingNode):
                    self.reject_node(key_node, "the value of `<<` must be a map or a list of maps")
                inherited = self.convert_node(parent, path, depth + 1) | inherited
        return inherited | members

    def count_node(self, node: yaml.Node) -> None:
        self.value_count += 1
        if self.value_count > MAX_VALUES or self.character_count > MAX_BYTES:
            self.reject_node(node, "the file is too large once its aliases are expanded")

    def decode_scalar(self, node: yaml.Node) -> str:
        self.character_count += len(node.value)
        try:
            # JSON writers escape a character outside the Basic Multilingual Plane as a surrogate pair.
            return str(node.value).encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeError:
            self.reject_node(node, "an escape sequence is only half a character")

    def reject_node(self, node: yaml.Node, message: str) -> NoReturn:
        raise DiagnosticsError(self.source, [Diagnostic(*_get_position(node.start_mark), None, message)], self.fix)


def _convert_scalar(tag: str, text: str) -> bool | int | float | str:
    """Convert `text` to a boolean or an ordinary number. YAML would read `0100` as 64 and `1:30` as 90."""
    digits = text.replace("_", "")
    if tag == "bool":
        return text.lower() in ("true", "yes", "on")
    if tag == "int" and re.fullmatch(r"[-+]?([0-9]{1,30}|0x[0-9a-fA-F]{1,30})", digits):
        return int(digits, 16 if "x" in digits else 10)
    if tag == "float" and re.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", digits):
        return float(digits) if math.isfinite(float(digits)) else text
    return text
