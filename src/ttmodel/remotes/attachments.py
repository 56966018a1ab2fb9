"""Reads the signatures and the list of compile caches that are attached to a package."""

from ttmodel.errors import RemoteFileNotFoundError, read_if_valid, suppress_and_log
from ttmodel.manifest import published_cache, signature
from ttmodel.manifest.published_cache import CACHES_FILE, PublishedCache, parse_caches
from ttmodel.manifest.signature import Signature, parse_signature
from ttmodel.transfer.protocols import Source
lazy from ttmodel.utils.concurrency import map_concurrently


def is_attachment(path: str) -> bool:
    """Return whether `path` in a package is a signature or a file of a published cache."""
    return bool(signature.SIGNATURE_PATH_PATTERN.fullmatch(path)) or path.startswith(published_cache.CACHES_PREFIX)


def find_unreadable_attachments(source: Source, include_caches: bool) -> list[str]:
    """Return the paths of the attachments that this release cannot parse, such as those of a later format.

    With `include_caches`, they include each file of the caches' directory that its index does not account for.
    """
    known_paths = {valid_signature.path for valid_signature in read_signatures(source)}
    paths = source.list_paths(signature.SIGNATURES_PREFIX)
    if include_caches:
        paths += source.list_paths(published_cache.CACHES_PREFIX)
        caches = read_if_valid(lambda: read_caches(source, "the destination"))
        if caches is not None:
            known_paths |= {CACHES_FILE, *(file.path for cache in caches for file in cache.segments)}
    return [path for path in paths if is_attachment(path) and path not in known_paths]


def read_signatures(source: Source) -> tuple[Signature, ...]:
    """Return the signatures of a package. A corrupt one is omitted."""

    def read_signature(path: str) -> Signature | None:
        return read_if_valid(lambda: parse_signature(path, source.read(path, signature.MAX_BYTES)))

    paths = list(filter(signature.SIGNATURE_PATH_PATTERN.fullmatch, source.list_paths(signature.SIGNATURES_PREFIX)))
    if not paths:
        return ()
    return tuple(filter(None, map_concurrently(read_signature, paths[: signature.MAX_SIGNATURES])))


def read_caches(source: Source, package: str) -> list[PublishedCache]:
    """Return the published caches in `source`. Messages name it by `package`."""
    with suppress_and_log(RemoteFileNotFoundError):
        return parse_caches(source.read(CACHES_FILE), f"The list of compile caches of {package}")
    return []
