"""The environment variables that affect tt-model, read once when a command or an API call starts."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

lazy from platformdirs import user_config_path

from ttmodel.errors import Error, suppress_and_log

DEFAULT_DOWNLOAD_TIMEOUT_SECONDS = 15.0
MAX_DOWNLOAD_TIMEOUT_SECONDS = 86_400.0


@dataclass(frozen=True)
class Settings:
    """A snapshot of the environment.

    A variable is validated when it is used, so an invalid value fails only the commands that need it.
    """

    environ: Mapping[str, str] = field(default_factory=lambda: frozendict(os.environ), repr=False)  # noqa: TID251

    def get(self, *names: str) -> str | None:
        """Return the value of the first variable in `names` that is set and not empty."""
        for name in names:
            value = self.environ.get(name)
            if value:
                return value
        return None

    @property
    def store_root(self) -> Path:
        """The store's directory. It is shared with tt-model-manager, because the `tt` CLI reads it."""
        cache_home = Path(self.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
        root = cache_home / "tt-model"
        legacy_root = cache_home / "tt-kernel"
        if legacy_root.is_dir() and not root.exists():
            return legacy_root
        return root

    @property
    def config_directory(self) -> Path:
        config_home = self.get("XDG_CONFIG_HOME")
        return Path(config_home).absolute() / "tt-model" if config_home else user_config_path("tt-model")

    @property
    def policy_directories(self) -> list[Path]:
        """The user's directory, then the system's. `host_root` adds a directory, and never hides /etc/tt-model."""
        return list(dict.fromkeys((self.config_directory, Path("/etc/tt-model"), self.host_root / "etc/tt-model")))

    @property
    def host_root(self) -> Path:
        return Path(self.get("TT_MODEL_HOST_ROOT") or "/").absolute()

    @property
    def api_key(self) -> str | None:
        return self.get("TT_MODEL_API_KEY")

    @property
    def base_url(self) -> str | None:
        return self.get("TT_MODEL_BASE_URL")

    @property
    def download_timeout(self) -> float:
        """The number of seconds for which a download may receive no data."""
        with suppress_and_log(ValueError):
            seconds = float(self.get("HF_HUB_DOWNLOAD_TIMEOUT") or DEFAULT_DOWNLOAD_TIMEOUT_SECONDS)
            if seconds > 0:
                return min(seconds, MAX_DOWNLOAD_TIMEOUT_SECONDS)
        raise Error("HF_HUB_DOWNLOAD_TIMEOUT is not a number above 0", "Set it to a number of seconds, or unset it.")
