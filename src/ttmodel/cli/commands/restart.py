from typing import Annotated

import typer

from ttmodel.cli import options, output
from ttmodel.cli.announcement import print_server_summary, read_server_summary
from ttmodel.cli.options import create_option, parse_device_ids, parse_variables
from ttmodel.cli.passthrough import PASSTHROUGH_OPTIONS, get_server_arguments, warn_of_similar_options
from ttmodel.cli.session import open_client
from ttmodel.errors import UsageError

OPTIONS = PASSTHROUGH_OPTIONS
UNSUPPORTED_OPTIONS = ("--print", "--reuse-cache", "--dry-run", "--all")


def run_restart(
    ctx: typer.Context,
    target: options.ServedTargetOrRecipe = None,
    name: options.Name = None,
    profile: Annotated[str | None, create_option("--profile PROFILE", "Change to this profile.")] = None,
    refresh: options.Refresh = False,
    image: options.Image = None,
    runtime: options.Runtime = None,
    follow: options.Follow = False,
    detach: Annotated[
        bool, create_option("--detach", "Return once the new container has started, and never go back.")
    ] = False,
    port: Annotated[int | None, create_option("--port PORT", "Change to this port.")] = None,
    host: options.Host = None,
    device_id: Annotated[str | None, create_option("--device-id 0,1", "Change to these devices.")] = None,
    wait: options.Wait = False,
    timeout: options.StartupTimeout = None,
    restart: options.Restart = False,
    env: options.Env = None,
    online: options.Online = False,
    with_token: options.WithToken = False,
    local_only: options.LocalOnly = False,
    no_weights: options.NoWeights = False,
    no_published_cache: options.NoPublishedCache = False,
    force: options.ServeForce = False,
    as_json: options.Json = False,
) -> None:
    """Replace a server, and keep the settings that you do not change.

    --env changes only the variables that it names. Arguments for the server replace the old ones, and a lone `--`
    removes them. The chips and the port stay reserved. If the new server fails to start, the old one comes back.
    A recipe is packaged first, while the old server still runs.
    """
    for argument in ctx.args:
        if argument in UNSUPPORTED_OPTIONS:
            raise UsageError(f"restart has no option {argument}", "If it is meant for the server, put it after `--`.")
    server_arguments = get_server_arguments(ctx, target)
    has_new_arguments = server_arguments or ctx.meta["has_dashes"]
    with open_client() as client:
        warn_of_similar_options(ctx, client.services.reporter)
        server = client.restart(
            target,
            profile=profile,
            name=name,
            port=port,
            host=host,
            device_id=parse_device_ids(device_id),
            args=server_arguments if has_new_arguments else None,
            env=parse_variables(env),
            online=online,
            with_token=with_token,
            restart=restart,
            force=force,
            no_weights=no_weights,
            no_published_cache=no_published_cache,
            image=image,
            runtime=runtime,
            refresh=refresh,
            local_only=local_only,
            wait=wait,
            detach=detach,
            follow=follow,
            timeout=timeout,
        )
        summary = None if as_json else read_server_summary(client, server)
    if summary:
        print_server_summary(summary)
    else:
        output.print_json(server)
