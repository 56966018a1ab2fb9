"""A trust policy, which says whose signature the packages that match a pattern need."""

import base64
import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from ttmodel.errors import IntegrityError, StorageError, UsageError, check_format
from ttmodel.manifest.reference import REGISTRY_SCHEME
from ttmodel.manifest.signature import Signature
from ttmodel.trust.keys import PublicKey
from ttmodel.utils.filesystem import read_limited, write_atomically
from ttmodel.utils.records import InvalidRecordError, decode_record
from ttmodel.validation.json_parser import parse_json

FORMAT = 1
POLICY_FILE = "trust.json"
FIX = "Every package is rejected until you restore that file, or remove it and add its keys again."


@dataclass(frozen=True)
class TrustRule:
    """The `keys` of which one must have signed each package that matches `pattern`."""

    pattern: str
    keys: tuple[PublicKey, ...]
    file: Path

    def matches(self, package: str) -> bool:
        """Return whether this rule applies to the package id `package`."""
        return fnmatchcase(package.lower(), self.pattern)

    def find_signer(self, signature: Signature) -> PublicKey | None:
        """Return the key of this rule that made `signature`, or None."""
        return next((key for key in self.keys if key.has_signed(signature)), None)


@dataclass(frozen=True)
class _KeyRecord:
    name: str
    key_id: str
    key: str
    """The DER form, in base64."""


@dataclass(frozen=True)
class _PolicyRecord:
    patterns: dict[str, list[_KeyRecord]]


def read_policy(directory: Path) -> list[TrustRule]:
    """Return the rules of the policy in `directory`. A policy that may exist but cannot be read raises."""
    path = directory / POLICY_FILE
    if _is_absent(path):
        return []
    try:
        document = parse_json(read_limited(path), f"The trust policy {path}", FIX)
        check_format(document, FORMAT, f"The trust policy {path}")
        patterns = decode_record(document, _PolicyRecord).patterns
        return [TrustRule(pattern.lower(), tuple(map(_decode_key, keys)), path) for pattern, keys in patterns.items()]
    except OSError as error:
        fix = "Every package is rejected until you may read it. Check its owner and mode."
        raise StorageError(f"The trust policy {path} cannot be read: {error.strerror}", fix) from None
    except InvalidRecordError, ValueError:
        raise IntegrityError(f"The trust policy {path} is corrupt", FIX) from None


def write_policy(directory: Path, rules: Iterable[TrustRule]) -> None:
    """Replace the policy in `directory` by `rules`. If its file is a symlink, the target is replaced."""
    record = _PolicyRecord({rule.pattern: list(map(_encode_key, rule.keys)) for rule in rules})
    text = json.dumps({"format": FORMAT, **asdict(record)}, indent=2)
    write_atomically((directory / POLICY_FILE).resolve(), f"{text}\n".encode())


def normalize_pattern(pattern: str) -> str:
    """Return `pattern` in lower case. Raises `UsageError` if it can match no id, and so would protect nothing."""
    pattern = pattern.lower()
    reason = _find_pattern_problem(pattern)
    if reason:
        fix = "Use a pattern on the id, such as 'acme/*', 'oci://registry.lab/*' or '*'."
        raise UsageError(f"The pattern {pattern!a} matches no package, because {reason}", fix)
    return pattern


def _is_absent(path: Path) -> bool:
    """`Path.exists` is also False if a parent cannot be searched. A dangling symlink does not count as absent."""
    try:
        path.lstat()
    except FileNotFoundError:
        return path.parent.exists() or not path.parent.is_symlink()
    except OSError as error:
        return isinstance(error, NotADirectoryError)
    return False


def _find_pattern_problem(pattern: str) -> str | None:
    name = pattern.removeprefix(REGISTRY_SCHEME)
    if not re.fullmatch(r"[a-z0-9._:/@*?[\]!-]+", name):
        return "an id has no spaces, commas or other special characters"
    if "@" in name or ("/" in name and ":" in name.rpartition("/")[2]):
        return "an id has no tag or revision"
    is_incomplete = ("/" not in name and "*" not in name) or name.endswith("/")
    matches_only_hub_ids = name == pattern and not name.startswith(("*", "?", "[", "oci"))
    has_registry_syntax = name.count("/") > 1 or ":" in name
    if is_incomplete or (matches_only_hub_ids and has_registry_syntax):
        return "an id is ORG/NAME, or starts with oci://"
    return None


def _encode_key(key: PublicKey) -> _KeyRecord:
    return _KeyRecord(key.name, key.id, base64.b64encode(key.der).decode())


def _decode_key(record: _KeyRecord) -> PublicKey:
    key = PublicKey(base64.b64decode(record.key), record.name)
    if key.id != record.key_id:
        raise InvalidRecordError(f"the key {record.name} does not match its key_id")
    return key
