"""Arguments and options that several commands share, and their shell completion."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from ttmodel.errors import Error, UsageError, suppress_and_log
from ttmodel.utils.resources import STARTERS
lazy from ttmodel.client import Client


def create_option(usage: str, help: str, **settings: Any) -> Any:
    """`usage` has the option's names and then its value, if it takes one: `--output -o FILE`."""
    tokens = usage.split()
    metavar = None if tokens[-1].startswith("-") else tokens.pop()
    return typer.Option(*tokens, metavar=metavar, help=help, **settings)


def create_argument(name: str, help: str, **settings: Any) -> Any:
    return typer.Argument(metavar=name, help=help, **settings)


def create_ignored_option(usage: str) -> Any:
    return create_option(usage, "Scripts written for tt-model-manager may pass this. It has no effect.", hidden=True)


def _complete_package(incomplete: str) -> list[str]:
    with suppress_and_log(Error, OSError):
        installed_ids = Client().services.storage.index.list_ids()
        return [name for name in (*installed_ids, *STARTERS) if name.startswith(incomplete)]
    return []


def _complete_profile(ctx: typer.Context, incomplete: str) -> list[str]:
    with suppress_and_log(Error, OSError):
        target = ctx.params.get("target") or next(iter(ctx.args), None)
        client = Client()
        profiles = client.services.package_lookup.get_installed(client.parse_target(target)).current.manifest.profiles
        return [profile.name for profile in profiles if profile.name.startswith(incomplete)]
    return []


def _create_target_argument(description: str, default: str = "the only installed package") -> Any:
    return create_argument("TARGET", f"{description}. Default: {default}.", autocompletion=_complete_package)


Target = Annotated[
    str | None,
    _create_target_argument(
        "ORG/NAME[@REV] or its URL, ORG/NAME:QUANT, oci://HOST/REPO[:TAG], an installed NAME or a staged directory"
    ),
]
InstalledTarget = Annotated[str | None, _create_target_argument("An installed package")]
VerifiedTarget = Annotated[
    str | None, _create_target_argument("An installed package, an archive, a staged directory or an evidence directory")
]
ServedTarget = Annotated[str | None, _create_target_argument("A package", "the only package that has a server")]
TargetOrRecipe = Annotated[
    str | None,
    _create_target_argument(
        "ORG/NAME[@REV] or its URL, ORG/NAME:QUANT, oci://HOST/REPO[:TAG], an installed NAME, a staged directory, "
        "or a recipe or its directory"
    ),
]
ServedTargetOrRecipe = Annotated[
    str | None, _create_target_argument("A package, or a recipe or its directory", "the only package that has a server")
]
MeasuredTarget = Annotated[
    str | None, _create_target_argument("A package or a staged directory", "the only running or installed package")
]
HubRepo = Annotated[str, create_argument("ORG/NAME", "A package on the Hub.")]
Input = Annotated[str, create_argument("FILE", "The file to read, or `-` for stdin.")]
Output = Annotated[str, create_option("--output -o FILE", "The file to write, or `-` for stdout.")]
Json = Annotated[bool, create_option("--json", "Print the result as JSON.")]
Profile = Annotated[
    str | None,
    create_option("--profile PROFILE", "The name or hardware label of a profile.", autocompletion=_complete_profile),
]
Name = Annotated[str | None, create_option("--name NAME", "The server's name, if a package has several servers.")]
BaseUrl = Annotated[
    str | None, create_option("--base-url URL", "The server to ask. Default: TT_MODEL_BASE_URL, or your only server.")
]
Model = Annotated[
    str | None,
    create_option("--model ID", "The model to ask: a server's name for it, a package's id or a model of a stack."),
]
RequestTimeout = Annotated[
    int,
    create_option("--timeout SECONDS", "Fail a request if the server sends nothing for this long.", min=1, max=10**6),
]
IncludeWeights = Annotated[
    bool, create_option("--include-weights", "Also remove unused weights that tt-model downloaded.")
]
Port = Annotated[
    int | None, create_option("--port PORT", "The port to listen on. Default: the first free port from 20000.")
]
Host = Annotated[
    str | None,
    create_option("--host ADDRESS", "Listen here instead of on 127.0.0.1. Set TT_MODEL_API_KEY to require a key."),
]
DeviceIds = Annotated[
    str | None, create_option("--device-id 0,1", "The devices to use. Default: whole boards that are free.")
]
Env = Annotated[
    list[str] | None,
    create_option(
        "--env NAME[=VALUE]", "Set a variable in the container. Without a value, yours is passed as a secret."
    ),
]
Online = Annotated[bool, create_option("--online", "Allow the server to download from the Hub.")]
Follow = Annotated[bool, create_option("--follow", "Show the server's log until it is ready.")]
Detach = Annotated[bool, create_option("--detach", "Return as soon as the container has started.")]
Wait = Annotated[bool, create_option("--wait", "If the chips are in use, wait until they are free.")]
StartupTimeout = Annotated[
    float | None, create_option("--timeout SECONDS", "How long to wait for the startup. Default: 4 hours.", min=0.001)
]
Restart = Annotated[bool, create_option("--restart", "Restart the server after a crash or a reboot.")]
Refresh = Annotated[bool, create_option("--refresh", "Update the package first.")]
LocalOnly = Annotated[bool, create_option("--local-only", "Fail instead of using the network.")]
NoWeights = Annotated[bool, create_option("--no-weights", "Do not check or download the weights.")]
NoPublishedCache = Annotated[
    bool, create_option("--no-published-cache", "Do not use a compile cache from the package.")
]
Sign = Annotated[Path | None, create_option("--sign KEY", "Sign it with this private key.", readable=False)]
ServeForce = Annotated[bool, create_option("--force", "Bypass the package's guard rules and driver range.")]
Image = Annotated[str | None, create_option("--image REF", "For a plain model: run it in this image.")]
Runtime = Annotated[
    str | None,
    create_option(
        "--runtime PACKAGE", "For a fine-tune: use this package's image and profiles.", autocompletion=_complete_package
    ),
]
StackPath = Annotated[
    Path | None, create_option("--file -f FILE", "The stack's file. Default: tt-stack.yaml.", readable=False)
]
WithToken = Annotated[bool, create_option("--with-token", "Give the server your Hub token.")]


def parse_variables(pairs: list[str] | None) -> dict[str, str | None]:
    return {key: value if equals else None for key, equals, value in (pair.partition("=") for pair in pairs or ())}


def parse_device_ids(text: str | None) -> list[int] | None:
    if text is None:
        return None
    if not re.fullmatch(r"[0-9]{1,4}( *, *[0-9]{1,4})*", text.strip()):
        raise UsageError(f"--device-id `{text}` is not a list of numbers", "Write it like --device-id 0,1.")
    return sorted({int(number) for number in text.split(",")})
