"""`tt-model list`."""

from ttmodel.cli import output
from ttmodel.cli.options import Json
from ttmodel.cli.session import open_client
from ttmodel.utils.formatting import format_size, shorten_digest
lazy from ttmodel.packages.results import PackageSummary


def run_list(as_json: Json = False) -> None:
    """List the installed packages and unfinished pulls."""
    with open_client() as client:
        packages = client.list_packages()
    heading = ("PACKAGE", "REVISION", "PIN", "ARCH", "IMAGE", "WEIGHTS", "STATE")
    empty_message = "No packages are installed. Try `tt-model serve smollm2-135m-llama`."
    output.print_list(packages, as_json, heading, _format_row, empty_message)


def _format_row(package: PackageSummary) -> tuple[str | None, ...]:
    revision = shorten_digest(package.revision) if package.revision else None
    pin = revision if package.pin == package.revision else package.pin
    image_size = format_size(package.image_bytes) if package.image_bytes else None
    state = package.state
    progress = package.unfinished_pull
    if progress:
        state += f"; unfinished pull, {format_size(progress['done'])} of {format_size(progress['total'])}"
    return package.id, revision, pin, package.arch, image_size, _format_weights(package), state


def _format_weights(package: PackageSummary) -> str | None:
    if not package.weights:
        return None
    if not package.weights_bytes:
        return f"({package.weights})"
    size = format_size(package.weights_bytes)
    if package.weights == "present":
        return size
    return f"{size} ({package.weights})"
