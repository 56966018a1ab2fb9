"""The settings that huggingface_hub reads from its own environment variables when it is imported."""

from dataclasses import dataclass
from pathlib import Path

lazy from huggingface_hub import constants

from ttmodel.errors import Error


@dataclass(frozen=True)
class HubSettings:
    """The values of huggingface_hub's constants."""

    endpoint: str
    offline: bool
    cache: Path
    token_file: Path
    no_implicit_token: bool


def get_hub_settings() -> HubSettings:
    """Return the settings. Raises `Error` if one of the HF_ variables is invalid."""
    try:
        endpoint = constants.ENDPOINT
    except ValueError as error:  # The library parses its variables when this line imports it.
        raise Error(
            f"huggingface_hub cannot read one of its HF_ variables: {error}",
            "HF_HUB_DOWNLOAD_TIMEOUT and HF_HUB_ETAG_TIMEOUT take whole seconds.",
        ) from None
    return HubSettings(
        endpoint,
        constants.HF_HUB_OFFLINE,
        Path(constants.HF_HUB_CACHE).absolute(),
        Path(constants.HF_TOKEN_PATH),
        constants.HF_HUB_DISABLE_IMPLICIT_TOKEN,
    )
