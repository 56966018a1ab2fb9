"""Checks the disks, the permissions of the store, and its records."""

from collections.abc import Iterator
from pathlib import Path

from ttmodel.diagnostics.report import CheckResult
from ttmodel.errors import Error
from ttmodel.host.disk import get_free_bytes
from ttmodel.storage import LocalStorage
from ttmodel.store.caches import find_foreign_directories, iter_all_compile_caches
from ttmodel.store.layout import StoreLayout
from ttmodel.utils.formatting import format_count, format_size

LOW_DISK_BYTES = 20_000_000_000
LOW_DISK_FIX = (
    "Free some space with `tt-model cache prune`, or move the directories with XDG_CACHE_HOME and HF_HUB_CACHE."
)


def check_disks(storage: LocalStorage, engine_data_root: Path | None) -> Iterator[CheckResult]:
    """Yield the free space for the store, the weights and, if `engine_data_root` is known, the engine's images."""
    path_by_content = {"packages and caches": storage.layout.root, "weights": storage.weights.root}
    if engine_data_root:
        path_by_content["the engine's images"] = engine_data_root
    for content, path in path_by_content.items():
        free_bytes = get_free_bytes(path)
        detail = f"{format_size(free_bytes)} free for {content} in {path}"
        if free_bytes >= LOW_DISK_BYTES:
            yield CheckResult("disk", "ok", detail)
        else:
            yield CheckResult("disk", "warning", detail, LOW_DISK_FIX)


def check_permissions(storage: LocalStorage) -> Iterator[CheckResult]:
    """Yield whether the user can write to the store and to the weights cache."""
    errors = map(storage.permissions.find_write_error, _iter_written_directories(storage.layout))
    store_error = next(filter(None, errors), None)
    if store_error:
        yield CheckResult.from_error("caches", store_error)
    else:
        yield CheckResult("caches", "ok", f"you can write to {storage.layout.root}")
    weights_error = storage.permissions.find_write_error(storage.weights.root)
    if weights_error:
        fix = f"You can serve the weights that are in it, but not download more. {weights_error.fix}"
        yield CheckResult("caches", "warning", f"the weights cache {storage.weights.root} is read-only for you", fix)


def check_records(storage: LocalStorage) -> list[CheckResult]:
    """Return whether the index and the version records can be read."""
    try:
        with storage.translate_os_errors():
            snapshot = storage.index.read_snapshot()
            unreadable_paths = storage.index.list_unreadable_records()
    except Error as error:
        return [CheckResult.from_error("records", error)]
    if snapshot.errors:
        return [CheckResult.from_error("records", record_error) for record_error in snapshot.errors.values()]
    if unreadable_paths:
        detail = f"the corrupt record {unreadable_paths[0]} belongs to no installed version"
        return [CheckResult("records", "warning", detail, "Remove it with `tt-model cache prune`.")]
    detail = f"the index has {format_count(len(snapshot.installed), 'package')}, and is intact"
    return [CheckResult("records", "ok", detail)]


def _iter_written_directories(layout: StoreLayout) -> Iterator[Path]:
    """Yield each parent before its children, which cannot be listed if the parent cannot be entered."""
    yield layout.root
    yield from find_foreign_directories(layout.root)
    yield from find_foreign_directories(layout.root / "pulled")
    paths = []
    for cache in iter_all_compile_caches(layout):
        paths += [cache.directory, *cache.directory.glob("*")]
    for path in (*paths, *layout.views.glob("*")):
        if path.is_dir():
            yield path
            yield from find_foreign_directories(path)
