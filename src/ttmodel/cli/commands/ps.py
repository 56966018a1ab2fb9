import shutil
import sys
import time
from typing import Annotated
from urllib.parse import urlsplit

from ttmodel.cli import output
from ttmodel.cli.options import Json, create_option
from ttmodel.cli.session import open_client
from ttmodel.utils.formatting import format_duration, shorten_digest
lazy from ttmodel.host.ports import format_url
lazy from ttmodel.servers.status import ServerStatus

REVISION_DIGITS = 7
MIN_WIDTH_FOR_MODEL_NAMES = 140


def run_ps(
    all_users: Annotated[bool, create_option("--all-users", "List the servers of all users.")] = False,
    check: Annotated[
        bool, create_option("--check", "Exit with 1 unless there are servers, and all are ready.")
    ] = False,
    as_json: Json = False,
) -> None:
    """List your servers, and the gateways of your stacks."""
    with open_client() as client:
        overview = client.services.overview_reader.read_overview(all_users=all_users)
    if as_json:
        output.print_json(overview.servers)
    elif overview.servers:
        _print_servers(overview.servers, show_owner=all_users)
    else:
        subject = "There are" if all_users else "You have"
        output.print_lines(f"{subject} no servers. Start one with `tt-model serve`.")
    if check:
        overview.check()


def _print_servers(servers: list[ServerStatus], *, show_owner: bool) -> None:
    """Columns without any value are omitted."""
    show_model = not sys.stdout.isatty() or shutil.get_terminal_size().columns >= MIN_WIDTH_FOR_MODEL_NAMES
    rows = [_create_row(server, show_owner=show_owner, show_model=show_model) for server in servers]
    titles = [title for title in rows[0] if any(row[title] is not None for row in rows)]
    cells = [[row[title] for title in titles] for row in rows]
    output.print_table([titles, *cells])


def _create_row(server: ServerStatus, *, show_owner: bool, show_model: bool) -> dict[str, object]:
    model_name = server.model if show_model else None
    return {
        "PACKAGE": server.package,
        "PROFILE": server.profile,
        "NAME": server.name,
        "OWNER": server.owner if show_owner else None,
        "STATE": server.state,
        "UPTIME": _format_uptime(server),
        "RESTARTS": server.restarts if server.container else None,
        "REVISION": shorten_digest(server.revision)[:REVISION_DIGITS] if server.revision else None,
        "ENDPOINT": None if server.state == "exited" else _format_listen_url(server),
        "DEVICES": ",".join(map(str, server.devices)) or None,
        "DETAILS": server.reason or model_name,
    }


def _format_uptime(server: ServerStatus) -> str | None:
    if server.state == "exited" or server.reason or not server.started_at:
        return None
    return format_duration(max(time.time() - server.started_at, 0))


def _format_listen_url(server: ServerStatus) -> str | None:
    """Return the server's URL with the address that it listens on, so that exposure to the network is visible."""
    port = urlsplit(server.endpoint or "").port
    if server.address and port:
        return format_url(server.address, port)
    return server.endpoint
