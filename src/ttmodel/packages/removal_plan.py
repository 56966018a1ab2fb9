"""Decides what can be freed. Nothing in this module changes a file or an image."""

import os
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ttmodel.manifest.file import File
from ttmodel.manifest.pins import PinnedWeights
from ttmodel.manifest.version import PackageVersion
from ttmodel.store.caches import CompileCache, iter_all_compile_caches, list_compile_caches
from ttmodel.transfer.partial import get_partial_path
from ttmodel.utils.formatting import format_count, shorten_digest
lazy from ttmodel.events import Reporter
lazy from ttmodel.packages.gc_roots import GcRoots
lazy from ttmodel.storage import LocalStorage
lazy from ttmodel.weights.cache import WeightsCache

VIEWS_ITEM_NAME = "Hugging Face homes of containers"

type WeightsEntry = tuple[PinnedWeights, File]


@dataclass(frozen=True)
class RemovalItem:
    """Something that is freed, as a report names it."""

    kind: str
    """`images`, `blobs`, `caches` or `weights`."""
    package: str | None
    name: str


type FreedSpace = Counter[RemovalItem]
"""The bytes that each item frees."""

TEMPORARY_FILES_ITEM = RemovalItem("blobs", None, "files of interrupted commands")


@dataclass
class RemovalPlan:
    """The images and files that no root reaches."""

    dropped_versions: Sequence[PackageVersion]
    """Their records are removed last, unless something of theirs has to stay."""
    images: list[PackageVersion] = field(default_factory=list)
    kept_images: list[PackageVersion] = field(default_factory=list)
    """The versions whose images a container still uses."""
    paths: dict[Path, RemovalItem] = field(default_factory=dict)
    """Files and directories of the store."""
    partial_downloads: dict[Path, WeightsEntry] = field(default_factory=dict)
    """The weights files whose partial downloads are removed, by blob path."""
    weights: dict[PinnedWeights, list[File]] = field(default_factory=dict)
    download_records: Sequence[WeightsEntry] = ()
    """The files whose download records are removed if the files themselves are gone afterwards."""


class RemovalPlanBuilder:
    """Builds one `RemovalPlan` from what `roots` does not reach, and reports what has to stay."""

    def __init__(
        self, dropped_versions: Sequence[PackageVersion], roots: GcRoots, *, storage: LocalStorage, reporter: Reporter
    ) -> None:
        self.plan = RemovalPlan(dropped_versions)
        self._roots = roots
        self._storage = storage
        self._reporter = reporter

    def add_dropped_versions(self, *, include_caches: bool) -> None:
        """Add the images, blobs and partial downloads of the dropped versions."""
        layout = self._storage.layout
        self._add_images()
        self._add_partial_downloads()
        for version in self.plan.dropped_versions:
            blob_paths = [layout.get_blob_path(blob) for blob in version.blobs]
            name = f"revision {shorten_digest(version.revision)}" if version.revision else "local build"
            self._add_paths([*blob_paths, *map(get_partial_path, blob_paths)], RemovalItem("blobs", version.id, name))
            if include_caches:
                for directory in sorted(cache.directory for cache in list_compile_caches(layout, version)):
                    self._add_paths([directory], RemovalItem("caches", version.id, directory.name))
                self._add_paths(
                    layout.list_view_directories(version), RemovalItem("caches", version.id, VIEWS_ITEM_NAME)
                )

    def add_orphans(self) -> None:
        """Add the blobs, records, compile caches and views that belong to no recorded version."""
        layout = self._storage.layout
        orphan_paths = [*layout.blobs.glob("*"), *self._storage.index.list_unreadable_records()]
        self._add_paths(orphan_paths, RemovalItem("blobs", None, "files of no known version"))
        for cache in iter_all_compile_caches(layout):
            self._add_paths([cache.directory], RemovalItem("caches", get_cache_creator(cache), cache.directory.name))
        self._add_paths(layout.views.glob("*"), RemovalItem("caches", None, VIEWS_ITEM_NAME))

    def add_weights(self, entries: Sequence[WeightsEntry]) -> None:
        """Add those of `entries` that tt-model has downloaded, and that no version or container uses."""
        weights_cache = self._storage.weights
        repo_names = {pin.cache_directory_name for pin, _ in entries}
        containers_by_repo = {name: self._roots.find_weights_user(weights_cache.root / name) for name in repo_names}
        references = _WeightsReferences(weights_cache, self._roots.versions, repo_names)
        dropped_ids = {version.id.lower() for version in self.plan.dropped_versions}
        kept_counts: Counter[str] = Counter()
        for pin, file in entries:
            container = containers_by_repo[pin.cache_directory_name]
            content_path = weights_cache.get_content_path(pin, file)
            is_managed = self._storage.downloads.has_blob(pin, file, content_path)
            if not (weights_cache.get_snapshot_path(pin) / file.path).is_symlink() and not content_path.exists():
                if is_managed and not container:
                    self.plan.weights.setdefault(pin, [])  # An interrupted removal may have left empty directories.
                continue
            package_id = references.find_package(pin, file)
            if package_id:
                user = package_id if package_id.lower() in dropped_ids else "another package"
                kept_counts[f"of {pin.repo_id} that {user} uses"] += 1
            elif container:
                kept_counts[f"of {pin.repo_id} that {container.description} uses"] += 1
            elif not is_managed:
                kept_counts[f"of {pin.repo_id} that tt-model did not download"] += 1
            else:
                self.plan.weights.setdefault(pin, []).append(file)
        self.plan.download_records = entries
        for reason, file_count in kept_counts.items():
            self._reporter.info(f"Kept {format_count(file_count, 'file')} {reason}")

    def _add_paths(self, paths: Iterable[Path], item: RemovalItem) -> None:
        for path in paths:
            if os.path.lexists(path) and not self._roots.is_path_in_use(path):
                self.plan.paths.setdefault(path, item)

    def _add_images(self) -> None:
        root_tags = {version.tag for version in self._roots.versions}
        reported_tags = set()
        for version in self.plan.dropped_versions:
            if version.tag in root_tags or not version.tag.startswith("tt-model/"):
                continue
            container = self._roots.find_image_user(version)
            if not container:
                self.plan.images.append(version)
                continue
            self.plan.kept_images.append(version)
            if version.tag not in reported_tags:
                reported_tags.add(version.tag)
                with self._reporter.scope(version.id):
                    self._reporter.info(f"Kept the image {version.tag}, which {container.description} uses")

    def _add_partial_downloads(self) -> None:
        root_blobs = {
            (pin.cache_directory_name, file.digest)
            for version in self._roots.versions
            for pin, file in version.weights_files.values()
        }
        for version in self.plan.dropped_versions:
            for pin, file in version.weights_files.values():
                if (pin.cache_directory_name, file.digest) not in root_blobs:
                    self.plan.partial_downloads[self._storage.weights.get_blob_path(pin, file)] = (pin, file)


class _WeightsReferences:
    """Maps the weights files in the repo directories `repo_names` to one of the `versions` that needs them."""

    def __init__(
        self, weights_cache: WeightsCache, versions: Sequence[PackageVersion], repo_names: Collection[str]
    ) -> None:
        self._ids_by_unlisted_repo: dict[str, str] = {}
        self._ids_by_file: dict[tuple[str, str | None, str], str] = {}
        self._ids_by_unlinked_blob: dict[tuple[str, str], str] = {}
        for version in versions:
            for pin in version.all_pins:
                repo_name = pin.cache_directory_name
                if repo_name not in repo_names:
                    continue
                if pin.files is None:
                    self._ids_by_unlisted_repo[repo_name] = version.id
                for file in pin.files or ():
                    self._ids_by_file[repo_name, pin.commit, file.path] = version.id
                # A version that was pulled without its weights has no symlink yet to a blob that it shares.
                for file in weights_cache.find_missing(pin):
                    self._ids_by_unlinked_blob[repo_name, file.digest] = version.id

    def find_package(self, pin: PinnedWeights, file: File) -> str | None:
        repo_name = pin.cache_directory_name
        return (
            self._ids_by_unlisted_repo.get(repo_name)
            or self._ids_by_file.get((repo_name, pin.commit, file.path))
            or self._ids_by_unlinked_blob.get((repo_name, file.digest))
        )


def get_cache_creator(cache: CompileCache) -> str | None:
    """Return the id of the package that created `cache`, if its metadata names one."""
    package_id = cache.metadata.get("package")
    return package_id if isinstance(package_id, str) else None
