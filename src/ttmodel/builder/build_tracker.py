"""Keeps a record of each running build, so that a later command can remove what a killed one left."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from pathlib import Path
lazy import secrets

from ttmodel.errors import Error, suppress_and_log
from ttmodel.store.layout import StoreLayout
from ttmodel.store.temporary import Workspace
from ttmodel.utils.filesystem import remove_tree, write_atomically
lazy from ttmodel.builder.staging import Staging
lazy from ttmodel.engine import containers, images
lazy from ttmodel.engine.client import ContainerEngine

_RECORD_FORMAT = 1
_RECORD_FILE = "build.json"
_LOCK_FILE = "lock"


@dataclass(frozen=True)
class TemporaryBuildNames:
    """The tags and the container that one build uses while it runs. The fields are the keys of its record."""

    name: str
    token: str
    target: str
    """The staged directory."""
    engine: str
    """The engine's address."""

    @property
    def dockerfile_tag(self) -> str:
        """The image of the author's Dockerfile."""
        return f"{self.final_tag}-own"

    @property
    def base_tag(self) -> str:
        """The image without the layer of the code."""
        return f"{self.final_tag}-base"

    @property
    def final_tag(self) -> str:
        """The complete image, until it has passed its checks and gets the tag that comes from its digest."""
        return f"tt-model/{self.name}:building-{self.token}"

    @property
    def container_name(self) -> str:
        return f"tt-model-verify-{self.token}"


class BuildTracker:
    """Provides the temporary names of a build, and removes them from the engine when the build ends or is killed."""

    def __init__(self, *, layout: StoreLayout, engine: ContainerEngine) -> None:
        self._records_directory = layout.builds / ".running"
        self._engine = engine

    @contextmanager
    def track_build(self, name: str, target: Path) -> Iterator[TemporaryBuildNames]:
        """Yield the names for a build of the package `name` into `target`. The store need not be writable."""
        names = TemporaryBuildNames(name, secrets.token_hex(6), str(target.absolute()), self._engine.address)
        directory = self._records_directory / names.token

        def remove_build(path: Path) -> int:
            with suppress_and_log(OSError, Error):
                self._clear_engine(names)
                return remove_tree(path)
            return 0

        workspace = Workspace(directory / _LOCK_FILE, lambda: [directory], remove_build)
        with workspace.acquire(is_lock_optional=True) as has_lock:
            if has_lock:
                with suppress_and_log(OSError, Error):
                    record = {"format": _RECORD_FORMAT, **asdict(names)}
                    write_atomically(directory / _RECORD_FILE, json.dumps(record).encode())
            yield names

    def remove_abandoned(self) -> None:
        """Remove what killed builds left. What cannot be removed now keeps its record for the next command."""
        with suppress_and_log(OSError):
            for record_path in list(self._records_directory.glob(f"*/{_RECORD_FILE}")):
                with suppress_and_log(OSError, Error, ValueError):
                    self._get_recorded_workspace(record_path).clear_if_abandoned()

    def _get_recorded_workspace(self, record_path: Path) -> Workspace:
        return Workspace(record_path.with_name(_LOCK_FILE), lambda: [record_path], self._remove_recorded_build)

    def _remove_recorded_build(self, record_path: Path) -> int:
        names = _decode_record(record_path.read_bytes())
        if not names:
            return 0
        Staging(Path(names.target)).clear_if_idle()
        self._clear_engine(names)
        if names.engine != self._engine.address:
            return 0  # The record stays for a command that uses the build's engine.
        return remove_tree(record_path.parent)

    def _clear_engine(self, names: TemporaryBuildNames) -> None:
        containers.remove_container(self._engine, names.container_name, force=True)
        for tag in (names.final_tag, names.base_tag, names.dockerfile_tag):
            images.untag_image(self._engine, tag)


def _decode_record(data: bytes) -> TemporaryBuildNames | None:
    """Return None for a record that is invalid or has another format."""
    record = json.loads(data)
    if not isinstance(record, dict) or record.pop("format", None) != _RECORD_FORMAT:
        return None
    has_expected_keys = record.keys() == {field.name for field in fields(TemporaryBuildNames)}
    if not has_expected_keys or not all(isinstance(value, str) for value in record.values()):
        return None
    return TemporaryBuildNames(**record)
