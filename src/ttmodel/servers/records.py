"""Locates a server's files in the store."""

from ttmodel.engine.servers import ServerInstance
from ttmodel.store.caches import CompileCache
from ttmodel.store.layout import StoreLayout
from ttmodel.store.server_records import ServerRecordStore


def get_server_records(layout: StoreLayout, server: ServerInstance) -> ServerRecordStore:
    """Return the readiness record and the previous log of `server`, which pass to the container that replaces it."""
    return ServerRecordStore.from_container_name(layout, server.canonical_name)


def find_compile_cache(layout: StoreLayout, server: ServerInstance) -> CompileCache | None:
    """Return the compile cache of `server`, or None unless it is in the store of `layout`."""
    directory = server.find_compile_cache_directory(layout.root)
    return CompileCache(directory) if directory else None
