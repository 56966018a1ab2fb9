"""Reads a signing key, and prompts for passphrases."""

import sys
from functools import partial
from pathlib import Path

import typer

from ttmodel.settings import Settings
lazy from ttmodel.trust.keys import PASSWORD_VARIABLE, PrivateKey, read_private_key


def read_signing_key(path: Path | None) -> PrivateKey | None:
    """Return the key at `path`, or None without a path. Only an encrypted key needs a passphrase."""
    if path is None:
        return None
    return read_private_key(path, partial(read_passphrase, f"Passphrase for {path}"))


def read_passphrase(prompt: str, *, is_new: bool = False) -> str | None:
    """Return the passphrase from the environment, or else from the terminal, or None. A new one is entered twice."""
    passphrase = Settings().environ.get(PASSWORD_VARIABLE)
    if passphrase is not None or not sys.stdin.isatty():
        return passphrase
    return str(typer.prompt(prompt, "", hide_input=True, confirmation_prompt=is_new, show_default=False, err=True))
