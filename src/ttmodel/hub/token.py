"""The user's Hub token, and where it came from. Its value is never shown."""

import os
from dataclasses import dataclass, field

lazy from huggingface_hub import get_token

from ttmodel.errors import AuthenticationError
from ttmodel.hub.settings import get_hub_settings
from ttmodel.settings import Settings

HUB_TOKEN_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")


@dataclass(frozen=True)
class Token:
    """A token, and the variable or the file that supplied it."""

    value: str = field(repr=False)
    source: str


def find_token(settings: Settings) -> Token | None:
    """Return the token that huggingface_hub would use. Unlike there, an unreadable token file is an error."""
    variables = (*HUB_TOKEN_VARIABLES, "HF_OIDC_RESOURCE")
    variable = next((name for name in variables if (settings.get(name) or "").strip()), None)
    path = get_hub_settings().token_file
    if not variable and not os.path.lexists(path):
        return None
    try:
        value = get_token()
    except (OSError, UnicodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not text"
        raise AuthenticationError(
            f"The Hub token in {path} cannot be read: {reason}",
            "Fix or remove the file, run `tt-model login`, or set HF_TOKEN.",
        ) from None
    source = variable or str(path)
    if value and not (value.isascii() and value.isprintable()):
        raise AuthenticationError(f"The Hub token from {source} contains invalid characters", "Copy the token again.")
    return Token(value, source) if value else None
