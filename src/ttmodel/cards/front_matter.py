"""Reads and edits a model card that already exists. An edit keeps everything else that its author wrote."""

import re

import yaml

from ttmodel.errors import InvalidFileError, suppress_and_log
from ttmodel.manifest.model import CARD_FILE
from ttmodel.utils.formatting import decode_text
from ttmodel.validation.json_parser import MAX_BYTES
from ttmodel.validation.yaml_parser import parse_yaml

CATALOG_TAG = "tt-model-catalog"
FIX = "Fix the lines between the two `---` markers."
_FRONT_MATTER_PATTERN = re.compile(r"\s*---[ \t]*\r?\n(.*?)^---[ \t]*(\r?\n|\Z)", re.DOTALL | re.MULTILINE)


def decode_card(data: bytes, source: str) -> str:
    """Return the text of a card. It has the same size limit and encodings as a recipe."""
    if len(data) > MAX_BYTES:
        raise InvalidFileError(f"{source} is larger than 1 MB", "Shorten it, or move images into files of their own.")
    with suppress_and_log(UnicodeError):
        text = decode_text(data)
        if "\0" not in text:
            return text
    raise InvalidFileError(f"{source} is not valid UTF-8", "Save it as UTF-8.")


def is_listed(card: str) -> bool:
    """Return whether the front matter of `card` has `CATALOG_TAG`."""
    return CATALOG_TAG in _read_tags(card)


def set_catalog_tag(card: str, listed: bool) -> str:
    """Return `card` with `CATALOG_TAG` if `listed` is true, and without it otherwise."""
    tags = set(_read_tags(card))
    if (CATALOG_TAG in tags) == listed:
        return card
    if listed:
        tags.add(CATALOG_TAG)
    else:
        tags.remove(CATALOG_TAG)
    mapping = yaml.representer.SafeRepresenter().represent_data({"tags": sorted(tags)})
    body = card
    match = _FRONT_MATTER_PATTERN.match(card)
    if match:
        body = card[match.end() :]
        # The other fields are copied as nodes, because loading them would turn `language: no` into `false`.
        original = yaml.compose(match[1], yaml.SafeLoader)
        if original:
            mapping.value[:0] = [(key, value) for key, value in original.value if key.value != "tags"]
    return f"---\n{yaml.serialize(mapping, allow_unicode=True)}---\n{body}"


def retarget_commands(card: str, old: str, new: str) -> str:
    """Return `card` with `new` in place of `old` in its commands. Elsewhere, `old` may refer to the weights."""
    command_pattern = (
        rf"(\b(?:tt-model|tt model|tt) +(?:pull|serve|stop|logs|profiles|info|rm) +){re.escape(old)}(?![\w/-]|\.\w)"
    )
    card = re.sub(command_pattern, lambda match: match[1] + new, card)
    return card if "://" in new else card.replace(f"/{old}/discussions", f"/{new}/discussions")


def _read_tags(card: str) -> list[str]:
    match = _FRONT_MATTER_PATTERN.match(card)
    if not match or not re.search(r"^[ \t]*[^#\s]", match[1], re.MULTILINE):
        return []
    # The blank lines make an error's line number that of the card.
    front_matter = "\n" * card.count("\n", 0, match.start(1)) + match[1]
    fields = parse_yaml(front_matter.encode(), CARD_FILE, FIX).value
    tags = None
    if isinstance(fields, dict):
        tags = fields.get("tags") or []
    if isinstance(tags, str):
        tags = [tags]
    if not isinstance(tags, list) or not all(isinstance(tag, str) for tag in tags):
        raise InvalidFileError(f"The front matter of {CARD_FILE} is not a YAML map with a list of tags", FIX)
    return tags
