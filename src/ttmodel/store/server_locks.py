"""The locks that order one user's commands on servers."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ttmodel.errors import suppress_and_log
from ttmodel.store.layout import StoreLayout
from ttmodel.utils.locking import acquire_lock


def get_restart_lock_path(layout: StoreLayout, package_id: str, instance_name: str | None) -> Path:
    """Return the lock that `restart` holds on the server of that package and `--name`, whatever its profile."""
    return layout.get_lock_path(f"restart {package_id.lower()} {instance_name or ''}")


@contextmanager
def lock_devices(layout: StoreLayout) -> Iterator[None]:
    """Keep the user's commands from resetting a board while one of them starts a stopped container on it."""
    with ExitStack() as lock:
        with suppress_and_log(OSError):  # `stop` also works with a home that cannot be written.
            lock.enter_context(acquire_lock(layout.get_lock_path("devices")))
        yield
