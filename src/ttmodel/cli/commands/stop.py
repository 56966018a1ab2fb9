from typing import Annotated

from ttmodel.cli import output
from ttmodel.cli.options import Json, Name, Profile, ServedTarget, create_option
from ttmodel.cli.session import open_client


def run_stop(
    target: ServedTarget = None,
    profile: Profile = None,
    name: Name = None,
    timeout: Annotated[int, create_option("--timeout SECONDS", "Kill a server after waiting this long.", min=0)] = 120,
    stop_all: Annotated[bool, create_option("--all", "Stop all your servers, and take your stacks down.")] = False,
    as_json: Json = False,
) -> None:
    """Stop your servers of a package, and forget their settings.

    A server gets time to close its devices. If it has to be killed, its Tenstorrent boards are reset.
    """
    with open_client() as client:
        results = client.stop(target, profile=profile, name=name, timeout=timeout, all=stop_all)
    if as_json:
        output.print_json(results)
    elif results or results.stack_names:
        output.print_lines(*dict.fromkeys(f"Stopped {result.package}" for result in results))
        output.print_lines(*(f"The stack {stack_name} is down" for stack_name in results.stack_names))
    elif profile or name:
        output.print_lines("No such server is running. See `tt-model ps`.")
    else:
        output.print_lines("Nothing is running.")
