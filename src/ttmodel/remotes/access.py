"""The service through which the others reach the Hub and registries."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property

from ttmodel.errors import RemoteUnavailableError
from ttmodel.events import EventHandler, ignore_event
lazy from ttmodel.hub.client import HubClient
lazy from ttmodel.hub.writer import HubWriter
lazy from ttmodel.transfer.http import HttpClient
lazy from ttmodel.transfer.network import Network

_is_offline = ContextVar("is_offline", default=False)


class RemoteAccess:
    """Creates the HTTP and Hub clients on first use, so that a command without requests does not import them."""

    def __init__(self, *, network: Network, on_event: EventHandler, retry_enabled: bool = True) -> None:
        self._network = network
        self._on_event = on_event
        self._retry_enabled = retry_enabled

    @property
    def is_offline(self) -> bool:
        """Whether the caller is inside `disable_network`."""
        return _is_offline.get()

    @property
    def http(self) -> HttpClient:
        """The HTTP client. It raises `RemoteUnavailableError` while the network is disabled."""
        self._check_online()
        return self._http

    @property
    def hub(self) -> HubClient:
        """The Hub client. It raises `RemoteUnavailableError` while the network is disabled."""
        self._check_online()
        return self._hub

    def create_hub_writer(self, repo_id: str, branch_point: str | None = None) -> HubWriter:
        """Return a writer of `repo_id`, which commits to a temporary branch if `branch_point` is a commit."""
        hub = self.hub  # It explains an invalid HF_ variable, which would crash the import of `HubWriter`.
        return HubWriter(hub, repo_id, branch_point)

    @contextmanager
    def disable_network(self, *, enabled: bool = True) -> Iterator[None]:
        """Reject access to remotes in the block, as `--local-only` does. With `enabled=False`, change nothing."""
        with _is_offline.set(enabled or self.is_offline):
            yield

    def copy_without_retries(self) -> RemoteAccess:
        """Return an access that shares the connections, retries no request and emits no event."""
        return RemoteAccess(network=self._network, on_event=ignore_event, retry_enabled=False)

    def refresh(self) -> None:
        """Discard the clients, which cache the Hub token and download links."""
        vars(self).pop("_hub", None)
        vars(self).pop("_http", None)

    @cached_property
    def _http(self) -> HttpClient:
        return HttpClient(self._network, self._on_event, self._retry_enabled)

    @cached_property
    def _hub(self) -> HubClient:
        return HubClient(self._http)

    def _check_online(self) -> None:
        if self.is_offline:
            raise RemoteUnavailableError(
                "This command needs the network, but --local-only is set", "Run it without --local-only."
            )
