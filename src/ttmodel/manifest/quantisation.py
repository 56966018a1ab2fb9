"""The names of GGUF quantisations, as they appear in file names and after `ORG/NAME:`."""

import re

UNNAMED_QUANTISATION = "GGUF"
"""The quantisation of a file whose name does not state one."""

_NAME_PATTERN = (
    r"(?:UD-)?(?:[IT]?Q[1-8](?:_(?:[0-9]|[KLMNPSTX]{1,3}|R[48]))*"
    r"|B?FP?16|FP?32|FP8|(?:MX|NV)FP4(?:_MOE)?)"
)
_NAME_IN_PATH_PATTERN = re.compile(rf"(?<![A-Z0-9]){_NAME_PATTERN}(?![A-Z0-9])")


def is_quantisation(text: str) -> bool:
    """Return whether `text` is a quantisation, or a GGUF file name, which selects among files of one quantisation."""
    return re.fullmatch(rf"{_NAME_PATTERN}|{UNNAMED_QUANTISATION}|[^\0:@]+\.GGUF", text.upper()) is not None


def parse_quantisation(path: str) -> str:
    """Return the last quantisation in `path`, in upper case. A preceding one describes the conversion's input."""
    names = _NAME_IN_PATH_PATTERN.findall(path.upper())
    return str(names[-1]) if names else UNNAMED_QUANTISATION


def is_same_quantisation(requested: str, actual: str | None) -> bool:
    """Return whether `requested` names `actual`. It may omit the prefix `UD-`, which marks a dynamic quantisation."""
    name = (actual or "").upper()
    return requested.upper() in (name, name.removeprefix("UD-"))
