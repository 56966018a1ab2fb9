import sys
from typing import Annotated

from ttmodel.cli import output
from ttmodel.cli.options import Name, Profile, ServedTarget, create_option
from ttmodel.cli.session import open_client
lazy from ttmodel.stacks.logs import LogOptions


def run_logs(
    target: ServedTarget = None,
    profile: Profile = None,
    name: Name = None,
    follow: Annotated[bool, create_option("--follow -f", "Keep printing new lines.")] = False,
    tail: Annotated[int | None, create_option("--tail N", "Print only the last N lines.", min=0)] = None,
    previous: Annotated[
        bool, create_option("--previous", "Print the log of the run before, such as one that crashed.")
    ] = False,
) -> None:
    """Print a server's log, even after a failed boot.

    With the name of a stack, print its gateway's log. Add --name MODEL for the log of one of its servers.
    """
    is_terminal = sys.stdout.isatty()
    options = LogOptions(profile=profile, name=name, follow=follow, tail=tail, previous=previous)
    with open_client() as client:
        log_selector = client.services.log_selector
        stack = log_selector.find_stack(target)
        if stack:
            lines = log_selector.read_stack_log(stack, options)
        else:
            lines = log_selector.read_server_log(client.parse_target(target), options)
        for line in lines:
            print(output.strip_escapes(line) if is_terminal else line, flush=follow)
