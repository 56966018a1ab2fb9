from typing import Annotated, Any

import typer

from ttmodel.cli import options, output
from ttmodel.cli.announcement import print_server_summary, read_server_summary
from ttmodel.cli.options import create_ignored_option, create_option, parse_device_ids, parse_variables
from ttmodel.cli.passthrough import PASSTHROUGH_OPTIONS, get_server_arguments, warn_of_similar_options
from ttmodel.cli.session import open_client
lazy from ttmodel.client import Client
lazy from ttmodel.export.formats.shell import render_run_command
lazy from ttmodel.launch.spec import ServerSpec
lazy from ttmodel.packages.runtime_options import RuntimeOptions
lazy from ttmodel.servers.specs import get_secret_sources

OPTIONS = PASSTHROUGH_OPTIONS


def run_serve(
    ctx: typer.Context,
    target: options.TargetOrRecipe = None,
    profile: options.Profile = None,
    image: options.Image = None,
    runtime: options.Runtime = None,
    follow: options.Follow = False,
    detach: options.Detach = False,
    print_only: Annotated[bool, create_option("--print", "Print the engine's command, and change nothing.")] = False,
    port: options.Port = None,
    host: options.Host = None,
    name: options.Name = None,
    device_id: options.DeviceIds = None,
    wait: options.Wait = False,
    timeout: options.StartupTimeout = None,
    restart: options.Restart = False,
    env: options.Env = None,
    online: options.Online = False,
    with_token: options.WithToken = False,
    refresh: options.Refresh = False,
    local_only: options.LocalOnly = False,
    no_weights: options.NoWeights = False,
    reuse_cache: Annotated[bool, create_option("--reuse-cache", "Reuse the previous version's compile cache.")] = False,
    no_published_cache: options.NoPublishedCache = False,
    force: options.ServeForce = False,
    as_json: options.Json = False,
    arch: Annotated[str | None, create_ignored_option("--arch")] = None,
    no_update_check: Annotated[bool, create_ignored_option("--no-update-check")] = False,
) -> None:
    """Pull what is missing, start the server, and wait until it responds.

    The server keeps running after the command ends. Unknown flags after TARGET, and everything after `--`, are
    passed to the server. A server that has crashed comes back with its settings, unless you give others.
    A recipe is packaged first if one of its inputs has changed.
    """
    spec_options: dict[str, Any] = {
        "profile": profile,
        "name": name,
        "port": port,
        "host": host,
        "device_id": parse_device_ids(device_id),
        "args": get_server_arguments(ctx, target),
        "env": parse_variables(env),
        "online": online,
        "with_token": with_token,
        "restart": restart,
        "force": force,
        "no_weights": no_weights,
        "no_published_cache": no_published_cache,
    }
    with open_client() as client:
        warn_of_similar_options(ctx, client.services.reporter)
        if print_only:
            with client.services.remotes.disable_network(enabled=local_only):
                spec = ServerSpec.from_options(**spec_options)
                runtime_options = client.parse_runtime_options(image, runtime)
                _print_run_command(client, target, spec, runtime_options, refresh=refresh, as_json=as_json)
            return
        server = client.serve(
            target,
            **spec_options,
            image=image,
            runtime=runtime,
            refresh=refresh,
            local_only=local_only,
            wait=wait,
            detach=detach,
            follow=follow,
            timeout=timeout,
            reuse_cache=reuse_cache,
        )
        summary = None if as_json else read_server_summary(client, server)
    if summary:
        print_server_summary(summary)
    else:
        output.print_json(server)


def _print_run_command(
    client: Client, target: str | None, spec: ServerSpec, runtime: RuntimeOptions, *, refresh: bool, as_json: bool
) -> None:
    services = client.services
    staged_target = services.package_lookup.get_last_staged(client.parse_target(target))
    preview = services.launch_previewer.preview(staged_target, spec, refresh=refresh, runtime=runtime, remember=True)
    secret_sources = get_secret_sources(spec, services.settings)
    for variable_name in preview.launch.secrets:
        if variable_name not in secret_sources:
            services.reporter.info(f"The value of {variable_name} is not shown; export it before you run this command")
    command = render_run_command(preview.launch, preview.program, secret_sources)
    if as_json:
        output.print_json({"command": command})
    else:
        print(command)
