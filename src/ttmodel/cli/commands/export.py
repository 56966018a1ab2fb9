"""`tt-model export`."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from ttmodel.cli import options
from ttmodel.cli.help import App
from ttmodel.cli.options import create_option, parse_device_ids, parse_variables
from ttmodel.cli.passthrough import PassthroughCommand
from ttmodel.cli.session import open_client
from ttmodel.errors import UsageError
lazy from ttmodel.export.formats.cluster import ClusterOptions
lazy from ttmodel.export.host import HostFormat
lazy from ttmodel.launch.spec import ServerSpec
lazy from ttmodel.launch.vendors import DeviceOverrides

HOST_FORMATS: dict[HostFormat, str] = {
    "compose": "Print a Compose file that serves the package on this machine.",
    "systemd": "Print a systemd service that serves the package, or starts the stack, on this machine.",
}
PASSTHROUGH_HELP = "\n\nEverything after `--` is passed to the server."

command_group = App(help="Print a Kubernetes, Compose or systemd configuration for a package or a stack.")

Force = Annotated[bool, create_option("--force", "Bypass the package's guard rules.")]
CLUSTER_PARAMETERS = (
    "namespace",
    "secret",
    "pull_secret",
    "storage_class",
    "volume_claim",
    "board",
    "device_resource",
    "hugepages",
    "runtime_class",
)
"""The parameters that apply to every model of a stack."""
STACK_FILE_KEYS = {
    "target": "package",
    "image": "package",
    "profile": "profile",
    "replicas": "replicas",
    "name": "name",
    "port": "listen",
    "host": "listen",
    "env": "env",
}
"""The key of a stack file that replaces each parameter."""


def _create_stack_option(*, hidden: bool = False) -> Any:
    return create_option(
        "--file -f FILE", "Export this stack file in place of a package.", hidden=hidden, readable=False
    )


@command_group.command(
    "kubernetes", cls=PassthroughCommand, help="Print a Deployment and its other resources." + PASSTHROUGH_HELP
)
def run_kubernetes(
    ctx: typer.Context,
    target: options.Target = None,
    file: Annotated[Path | None, _create_stack_option()] = None,
    profile: options.Profile = None,
    image: Annotated[
        str | None,
        create_option("--image HOST/REPO:TAG", "The image that the cluster pulls. HOST/REPO@DIGEST also works."),
    ] = None,
    replicas: Annotated[int, create_option("--replicas N", "The number of servers.", min=0, max=10_000)] = 1,
    namespace: Annotated[
        str | None, create_option("--namespace NAME", "The namespace. Default: kubectl's own.")
    ] = None,
    name: Annotated[
        str | None,
        create_option("--name NAME", "The name of the resources. Default: based on the package and profile."),
    ] = None,
    secret: Annotated[
        str | None,
        create_option("--secret NAME", "The Secret with HF_TOKEN and other secrets. Default: the same as --name."),
    ] = None,
    pull_secret: Annotated[
        str | None, create_option("--pull-secret NAME", "The Secret with the registry's login.")
    ] = None,
    storage_class: Annotated[
        str | None,
        create_option("--storage-class NAME", "The storage class of the volume for weights and compile cache."),
    ] = None,
    volume_claim: Annotated[
        str | None, create_option("--volume-claim NAME", "Use an existing claim for that volume.")
    ] = None,
    board: Annotated[
        str | None, create_option("--board NAME", "The Tenstorrent board to claim. Default: the profile's.")
    ] = None,
    device_resource: Annotated[
        str | None, create_option("--device-resource VENDOR/NAME", "Request devices as this extended resource.")
    ] = None,
    hugepages: Annotated[
        int | None,
        create_option("--hugepages GIB", "Huge pages to request. Default: 1 per Tenstorrent chip.", min=0, max=100_000),
    ] = None,
    runtime_class: Annotated[
        str | None, create_option("--runtime-class NAME", "The pods' RuntimeClass, such as `nvidia` on k3s.")
    ] = None,
    env: options.Env = None,
    online: options.Online = False,
    with_token: options.WithToken = False,
    force: Force = False,
) -> None:
    cluster = ClusterOptions(
        name=name,
        namespace=namespace,
        replicas=replicas,
        secret=secret,
        pull_secret=pull_secret,
        storage_class=storage_class,
        volume_claim=volume_claim,
        devices=DeviceOverrides(board, device_resource, hugepages),
        runtime_class=runtime_class,
    )
    if file is not None:
        _reject_server_parameters(ctx, allowed=CLUSTER_PARAMETERS)
        with open_client() as client:
            text = client.services.stack_kubernetes_exporter.export(file, cluster)
    else:
        spec = ServerSpec(
            profile=profile,
            args=ctx.meta["after_dashes"],
            env=parse_variables(env),
            online=online,
            with_token=with_token,
            force=force,
        )
        with open_client() as client:
            text = client.services.kubernetes_exporter.export(client.parse_target(target), spec, cluster, image)
    print(text, end="")


def _create_host_command(host_format: HostFormat) -> Callable[..., None]:
    def run_export(
        ctx: typer.Context,
        target: options.Target = None,
        file: Annotated[Path | None, _create_stack_option(hidden=host_format != "systemd")] = None,
        profile: options.Profile = None,
        port: options.Port = None,
        host: options.Host = None,
        name: options.Name = None,
        device_id: options.DeviceIds = None,
        env: options.Env = None,
        online: options.Online = False,
        with_token: options.WithToken = False,
        force: Force = False,
    ) -> None:
        if file is not None:
            print(_export_stack_unit(ctx, host_format, file), end="")
            return
        spec = ServerSpec(
            profile=profile,
            name=name,
            port=port,
            host=host,
            device_ids=parse_device_ids(device_id),
            args=ctx.meta["after_dashes"],
            env=parse_variables(env),
            online=online,
            with_token=with_token,
            force=force,
        )
        with open_client() as client:
            text = client.services.host_exporter.export(client.parse_target(target), spec, host_format)
        print(text, end="")

    return run_export


def _export_stack_unit(ctx: typer.Context, host_format: HostFormat, file: Path) -> str:
    if host_format != "systemd":
        raise UsageError(
            f"A stack cannot be exported for {host_format.title()}, because its gateway is not a container",
            "Run it with `tt-model up`, or start it at boot with `tt-model export systemd -f FILE`.",
        )
    _reject_server_parameters(ctx)
    with open_client() as client:
        return client.services.stack_systemd_exporter.export(file, sys.argv[0])


def _reject_server_parameters(ctx: typer.Context, *, allowed: Sequence[str] = ()) -> None:
    """Raise `UsageError` for a parameter other than `allowed`, because it describes a single server."""
    if ctx.meta["after_dashes"]:
        raise UsageError(
            "Arguments after `--` cannot be used with -f", "Put them in a model's `args` in the stack file."
        )
    for parameter in ctx.command.params:
        name = str(parameter.name)
        source = ctx.get_parameter_source(name)
        if name == "file" or name in allowed or source is None or source.name != "COMMANDLINE":
            continue
        label = "A TARGET" if name == "target" else parameter.opts[0]
        fix = "Remove it, or export a single package."
        if name in STACK_FILE_KEYS:
            fix = f"Remove it, and set `{STACK_FILE_KEYS[name]}` in the stack file."
        raise UsageError(f"{label} cannot be used with -f", fix)


for _format, _help in HOST_FORMATS.items():
    command_group.command(_format, cls=PassthroughCommand, help=_help + PASSTHROUGH_HELP)(_create_host_command(_format))
