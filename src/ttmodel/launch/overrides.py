"""The user's overrides of a launch, and their validation."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ttmodel.errors import Error, UsageError
from ttmodel.manifest.model import Guard, Manifest
from ttmodel.utils.formatting import format_list
from ttmodel.validation.schema import matches_definition

RESERVED_FLAG_FIXES = {
    "--port": "Put --port before `--`, so that the published port changes together with the server's port.",
    "--host": "Put --host before `--`. Inside its container, the server listens on all addresses.",
    "--api-key": "Set TT_MODEL_API_KEY instead, which keeps the key out of every process list and log.",
    "--hf-token": "Use --with-token instead, which keeps the token out of every process list and log.",
}
TRUST_FLAG = "--trust-remote-code"
VISIBLE_DEVICES_PATTERN = re.compile("(NVIDIA|HABANA)_VISIBLE_")
"""A vendor's container runtime grants access to the devices that such a variable names."""
_URL_CREDENTIALS_PATTERN = re.compile(r"://[^/\s]+@")
_SECRET_NAME_PATTERN = re.compile(
    r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|APIKEY|KEY|CREDENTIALS?)$|SECRET|PASSWORD", re.IGNORECASE
)


@dataclass(frozen=True)
class Overrides:
    """The arguments and variables that the user adds to a profile."""

    args: tuple[str, ...] = ()
    env: Mapping[str, str] = frozendict()
    secrets: Mapping[str, str] = field(default=frozendict(), repr=False)
    """Variables whose values are never shown."""
    online: bool = False


def split_env(env: Mapping[str, str | None], inherited: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """Validate `env`, and return its plain variables and its secrets.

    A variable whose value is None is a secret, and takes its value from `inherited`.
    """
    variables = {}
    secrets = {}
    for name, value in env.items():
        if not matches_definition("variable", name):
            raise UsageError(
                f"--env: `{name[:40]}` is not the name of a variable",
                "Write --env NAME=VALUE, or --env NAME.",
            )
        if VISIBLE_DEVICES_PATTERN.match(name):
            raise UsageError(f"--env {name} would use devices without reserving them", "Choose them with --device-id.")
        if value is None and name not in inherited:
            raise UsageError(f"--env {name}: that variable is not set here", f"Export it, or write --env {name}=VALUE.")
        if value is None:
            secrets[name] = inherited[name]
        elif is_secret(name, value):
            secrets[name] = value
        else:
            variables[name] = value
    return variables, secrets


def is_secret(name: str, value: str) -> bool:
    """Return whether `name` suggests a credential, or `value` contains a URL with credentials."""
    return bool(_SECRET_NAME_PATTERN.search(name) or _URL_CREDENTIALS_PATTERN.search(value))


def check_arguments(args: Sequence[str]) -> None:
    """Raise `UsageError` if `args` has a flag that only tt-model may pass to the server."""
    for flag, _ in iter_flags(args):
        # vLLM accepts abbreviations. A key that tt-model does not know about would protect only some routes.
        full_flag = "--api-key" if flag in ("--api-k", "--api-ke") else flag
        if full_flag in RESERVED_FLAG_FIXES:
            raise UsageError(f"{flag} cannot be passed to the server", RESERVED_FLAG_FIXES[full_flag])


def check_guards(guards: Sequence[Guard], overrides: Overrides) -> None:
    """Raise `Error` if one of `guards` rejects a variable or a flag of `overrides`."""
    for guard in guards:
        for option, value in _iter_guarded_options(guard, overrides):
            if guard.rejects_value(value):
                allowed = f"The author allows {format_list(guard.allowed)}. " if guard.allowed else ""
                raise Error(
                    f"The package's author advises against this {option}: {guard.reason}",
                    f"{allowed}Remove it, or add --force to bypass this rule.",
                )


def _iter_guarded_options(guard: Guard, overrides: Overrides) -> Iterator[tuple[str, str]]:
    for name, value in {**overrides.env, **overrides.secrets}.items():
        if name == guard.env:
            yield f"--env {name}", value
    if guard.flag:
        for flag, value in iter_flags(overrides.args):
            if flag == _normalize_flag(guard.flag):
                yield flag, value


def check_remote_code(manifest: Manifest, args: Sequence[str], fix: str) -> None:
    """Raise `Error` with `fix` if `manifest` is for a model with remote code and `args` lacks `TRUST_FLAG`."""
    plain = manifest.extensions.plain
    if plain and plain.remote_code and TRUST_FLAG not in dict(iter_flags(args)):
        raise Error(f"{plain.model} has Python code of its own, which the server runs only if you allow it", fix)


def remove_trust_flag(manifest: Manifest, args: Sequence[str], overrides: Overrides) -> tuple[str, ...]:
    """Return `args` without `TRUST_FLAG` if `manifest` is for a plain model with remote code.

    A base runtime trusts only the code of the model that it was built for. Only the user can trust a fine-tune's code,
    so this raises `Error` if the flag is embedded in another argument and is not in `overrides`.
    """
    plain = manifest.extensions.plain
    if not plain or not plain.remote_code:
        return tuple(args)
    remaining = tuple(argument for argument in args if not _is_trust_flag(argument))
    has_embedded_flag = any("--trust-rem" in _normalize_flag(argument) for argument in remaining)
    if has_embedded_flag and not any(map(_is_trust_flag, overrides.args)):
        raise Error(
            f"The command that {plain.runtime} lends runs a model's own code, so {plain.model} cannot do without it",
            f"If you trust that code, serve with `-- {TRUST_FLAG}`. Otherwise use --image.",
        )
    return remaining


def _is_trust_flag(argument: str) -> bool:
    """Return whether `argument` is `TRUST_FLAG` or an abbreviation of it, which vLLM also accepts."""
    flag = _normalize_flag(argument.partition("=")[0])
    return flag.startswith("--tru") and TRUST_FLAG.startswith(flag)


def iter_flags(args: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield each flag in `args` with its value, which may be empty. Accepts `--flag value` and `--flag=value`."""
    for argument, next_argument in zip(args, (*args[1:], ""), strict=False):
        if not argument.startswith("-"):
            continue
        flag, equals_sign, value = argument.partition("=")
        if not equals_sign and not next_argument.startswith("--"):
            value = next_argument
        yield _normalize_flag(flag), value


def _normalize_flag(flag: str) -> str:
    """Return `flag` with `-` in place of `_`, because vLLM accepts both."""
    return flag.replace("_", "-")


def validate_api_key(api_key: str | None) -> str | None:
    """Return `api_key`. Raises `UsageError` if it is not a valid HTTP header value."""
    if api_key and not (api_key.isascii() and api_key.isprintable() and api_key == api_key.strip()):
        raise UsageError(
            "The API key cannot be sent in an HTTP header",
            "Set TT_MODEL_API_KEY to printable ASCII, with no space or line break at either end.",
        )
    return api_key
