"""Exports what `serve` would run on this machine, for Compose or systemd."""

import shlex
import shutil
from dataclasses import replace
from typing import Literal

from ttmodel.engine.client import DEFAULT_SOCKET, ContainerEngine, EngineConnectionError
from ttmodel.errors import suppress_and_log
from ttmodel.export.formats.shell import EngineCli
from ttmodel.export.inputs import add_secret_placeholders, check_utf8
from ttmodel.packages.local_files import LocalFiles
from ttmodel.servers.specs import get_secret_sources
lazy from ttmodel.events import Reporter
lazy from ttmodel.export.formats import compose, systemd
lazy from ttmodel.launch.spec import ServerSpec
lazy from ttmodel.packages.locator import PackageLocator
lazy from ttmodel.packages.targets import Target
lazy from ttmodel.servers.preview import LaunchPreviewer
lazy from ttmodel.settings import Settings
lazy from ttmodel.storage import LocalStorage

type HostFormat = Literal["compose", "systemd"]


class HostExporter:
    """Renders the launch of a server on this machine. It fetches only metadata, and changes nothing."""

    def __init__(
        self,
        *,
        previewer: LaunchPreviewer,
        locator: PackageLocator,
        engine: ContainerEngine,
        storage: LocalStorage,
        settings: Settings,
        reporter: Reporter,
    ) -> None:
        self._previewer = previewer
        self._locator = locator
        self._engine = engine
        self._storage = storage
        self._settings = settings
        self._reporter = reporter

    def export(self, target: Target | None, spec: ServerSpec, host_format: HostFormat) -> str:
        """Return a Compose file or a systemd unit that serves `target`. The checks are those of `serve --print`."""
        spec = add_secret_placeholders(spec)
        preview = self._previewer.preview(target, spec)
        launch = preview.launch
        check_utf8(*launch.command, *launch.env.values(), *(str(mount.source) for mount in launch.mounts))
        self._warn_if_not_installed(target)
        engine_cli = self._describe_engine_cli(preview.program, spec)
        if host_format == "compose":
            return compose.render_compose_file(launch, engine_cli)
        return systemd.render_server_unit(launch, engine_cli)

    def _warn_if_not_installed(self, target: Target | None) -> None:
        candidate = self._locator.locate(target)
        version = candidate.version
        if candidate.installed_version and LocalFiles(self._storage, version).get_weights_state() in (None, "present"):
            return
        command = shlex.join(["tt-model", "pull", target.text if target else version.id, "--with-weights"])
        with self._reporter.scope(version.id):
            self._reporter.warn(f"This needs the package and its weights. Run `{command}`, then export again")

    def _describe_engine_cli(self, program: str, spec: ServerSpec) -> EngineCli:
        program_path = shutil.which(program) or program
        engine_cli = EngineCli(program, program_path, secret_sources=get_secret_sources(spec, self._settings))
        with suppress_and_log(EngineConnectionError):
            address = None if self._engine.address == DEFAULT_SOCKET else self._engine.address
            return replace(engine_cli, rootless=self._engine.runtime.rootless, address=address)
        return engine_cli
