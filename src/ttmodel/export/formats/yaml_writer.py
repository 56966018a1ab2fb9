"""Writes YAML that PyYAML and Go's parsers read in the same way."""

import re
from collections.abc import Iterable

import yaml

# PyYAML leaves `y`, `1e3` and `0o17` unquoted, and Go reads them as a boolean and as numbers.
_UNQUOTED_PATTERN = re.compile(r"(?![yYnN]$)(--?|/)?[A-Za-z][A-Za-z0-9_./=-]*")


class LiteralBlock(str):
    """Text that is written as a literal block, line by line."""


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def _represent_string(dumper: yaml.SafeDumper, text: str) -> yaml.ScalarNode:
    if isinstance(text, LiteralBlock):
        style = "|"
    elif _UNQUOTED_PATTERN.fullmatch(text):
        style = None
    else:
        style = '"'
    return dumper.represent_scalar("tag:yaml.org,2002:str", str(text), style)


_Dumper.add_multi_representer(str, _represent_string)
_Dumper.add_representer(str, _represent_string)


def dump_documents(documents: Iterable[object]) -> str:
    """Return `documents` as a YAML stream, with the keys in their original order and without aliases."""
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=1 << 30)


def drop_empty_fields(**fields: object) -> dict[str, object]:
    """Return the `fields` whose values are truthy."""
    return {name: value for name, value in fields.items() if value}
