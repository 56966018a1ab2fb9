"""The API keys that authorize clients."""

import hmac
import logging
import os
import re
import secrets
import stat
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ttmodel.utils import formatting

MAX_FILE_BYTES = 1_000_000
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1f\x7f]")
_COMMENT_START = re.compile(r"(?:^|\s)#")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class KeyRecord:
    """The metadata of one API key."""

    name: str | None = None
    """The comment after the key in the keys file."""


def read_keys(path: Path) -> dict[str, KeyRecord]:
    """Return the records in the keys file `path`, by key. Raises `ValueError` with the reason if it is unreadable."""
    try:
        return parse_keys(_read_regular_file(path))
    except OSError as error:
        raise ValueError(error.strerror) from None


def parse_keys(data: bytes) -> dict[str, KeyRecord]:
    """Parse lines of the form `KEY` or `KEY  # NAME`. Raises `ValueError` for bytes that are not text."""
    try:
        content = formatting.decode_text(data)
    except UnicodeError:
        raise ValueError("it is not UTF-8 or UTF-16 text") from None
    if _CONTROL_CHARACTER.search(content):
        raise ValueError("it contains control characters")
    records: dict[str, KeyRecord] = {}
    for line in content.splitlines():
        # Files that were joined have a byte order mark in the middle.
        key, *comment = _COMMENT_START.split(line.removeprefix("\ufeff"), maxsplit=1)
        if key.strip():
            records.setdefault(key.strip(), KeyRecord("".join(comment).strip() or None))
    return records


def hash_key(key: str, salt: str) -> str:
    """Return the HMAC of `key`. Clients do not know `salt`, so the time of a comparison reveals nothing about a key."""
    return hmac.digest(salt.encode(), key.encode(errors="surrogatepass"), "sha256").hex()


@dataclass(frozen=True)
class _KeyTable:
    salt: str
    records: Mapping[str, KeyRecord]
    """By the result of `hash_key`."""


class KeyStore:
    """The authorized API keys. It rejects every client until it is loaded, and is thread-safe."""

    def __init__(self) -> None:
        self._salt = secrets.token_hex(32)
        self._table: _KeyTable | None = _KeyTable(self._salt, {})
        self._log_message = ""
        self._lock = threading.Lock()

    def load(self, path: Path | None) -> None:
        """Authorize the keys that the file `path` contains now, or every client if `path` is None."""
        if path is None:
            self._set_table(None, "Clients need no API key.")
            return
        records, log_message = _read_records(path)
        hashed_records = {hash_key(key, self._salt): record for key, record in records.items()}
        self._set_table(_KeyTable(self._salt, hashed_records), log_message)

    def load_digest(self, digest: str, salt: str) -> None:
        """Authorize only the key for which `hash_key` returns `digest`."""
        self._set_table(_KeyTable(salt, {digest: KeyRecord()}), "Clients need the key from TT_MODEL_API_KEY.")

    def find_record(self, key: str | None) -> KeyRecord | None:
        """Return the record of an authorized `key`, or else None. If no key is required, the record has no name."""
        table = self._table
        if table is None:
            return KeyRecord()
        if key is None:
            return None
        return table.records.get(hash_key(key, table.salt))

    def is_authorized(self, key: str | None) -> bool:
        """Return whether a client that sends `key` is authorized."""
        return self.find_record(key) is not None

    def _set_table(self, table: _KeyTable | None, log_message: str) -> None:
        with self._lock:
            if (table, log_message) != (self._table, self._log_message):
                self._table = table
                self._log_message = log_message
                level = logging.WARNING if table and not table.records else logging.INFO
                logger.log(level, "%s", log_message)


def _read_records(path: Path) -> tuple[dict[str, KeyRecord], str]:
    """Return the file's keys, and a message about them for the log."""
    try:
        records = read_keys(path)
    except ValueError as reason:
        return {}, f"Nobody is admitted, because {path} cannot be read: {reason}."
    if not records:
        return records, f"Nobody is admitted, because {path} contains no key."
    return records, f"Loaded {formatting.format_count(len(records), 'API key')} from {path}."


def _open_nonblocking(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY)


def _read_regular_file(path: Path) -> bytes:
    with open(path, "rb", opener=_open_nonblocking) as file:
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise ValueError("it is not a regular file")
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"it is larger than {formatting.format_size(MAX_FILE_BYTES)}")
    return data
