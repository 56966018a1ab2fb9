"""Stores a Hub token where `hf` and huggingface_hub read it."""

from ttmodel.hub.token import HUB_TOKEN_VARIABLES
lazy from ttmodel.events import Reporter
lazy from ttmodel.hub.writer import save_token
lazy from ttmodel.remotes.access import RemoteAccess
lazy from ttmodel.settings import Settings


class HubAuthenticator:
    """Logs the user in to the Hub."""

    def __init__(self, *, settings: Settings, remotes: RemoteAccess, reporter: Reporter) -> None:
        self._settings = settings
        self._remotes = remotes
        self._reporter = reporter

    def log_in(self, token: str) -> str:
        """Validate and store `token`, and return the name of its user."""
        hub = self._remotes.hub  # It explains an invalid HF_ variable, which would crash the import of `save_token`.
        username = save_token(hub, token)
        for variable in HUB_TOKEN_VARIABLES:
            if self._settings.get(variable) not in (None, token):
                self._reporter.warn(f"{variable} is set, and takes precedence over the stored token")
                break
        return username
