"""The Python API. The command line calls the same methods."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, overload

from ttmodel.errors import UsageError
from ttmodel.evaluation.defaults import BENCH_TIMEOUT_SECONDS, QUALIFY_TIMEOUT_SECONDS
from ttmodel.events import EventHandler, Reporter, ignore_event
from ttmodel.services import Services
from ttmodel.settings import Settings
lazy from ttmodel.evaluation.options import BenchOptions, QualifyOptions
lazy from ttmodel.evaluation.reports import BenchResult, QualifyResult
lazy from ttmodel.launch.spec import ServerSpec, StartOptions
lazy from ttmodel.packages.results import PackageSummary, PullPreview, PullResult
lazy from ttmodel.packages.runtime_options import RuntimeOptions, validate_runtime_options
lazy from ttmodel.packages.targets import Target, parse_target
lazy from ttmodel.servers.handles import RunningServer
lazy from ttmodel.servers.status import ServerStatus
lazy from ttmodel.servers.stopper import select_standalone_servers
lazy from ttmodel.stacks.options import UpOptions
lazy from ttmodel.stacks.results import DownResults, StopResults, UpResult
lazy from ttmodel.stacks.stack_file import read_stack_file

type StrPath = str | os.PathLike[str]


class Client:
    """Pulls, serves and evaluates packages, as the command line does. It prints nothing.

    The environment variables are read when the client is created. `on_event` receives progress, from any thread.
    """

    def __init__(self, *, on_event: EventHandler | None = None) -> None:
        self.services = Services(settings=Settings(), reporter=Reporter(on_event or ignore_event))
        """The internal services, for the command line. They are not part of the public API."""

    @overload
    def parse_target(self, text: StrPath) -> Target: ...
    @overload
    def parse_target(self, text: None) -> None: ...
    def parse_target(self, text: StrPath | None) -> Target | None:
        """Return the target that `text` names, for a service. A `PathLike` is never parsed as the name of a package."""
        if text is None:
            return None
        if isinstance(text, str):
            return parse_target(text)
        return parse_target(os.path.join(os.curdir, text))  # noqa: PTH118

    def parse_runtime_options(self, image: str | None, runtime: StrPath | None) -> RuntimeOptions:
        """Return the options for the values of `--image` and `--runtime`, for a service."""
        validate_runtime_options(image, runtime)
        return RuntimeOptions(image, self.parse_target(runtime))

    # Packages

    @overload
    def pull(
        self,
        target: StrPath | None = None,
        *,
        with_weights: bool = False,
        xet: bool = False,
        image: str | None = None,
        runtime: StrPath | None = None,
        dry_run: Literal[False] = False,
    ) -> PullResult: ...

    @overload
    def pull(
        self,
        target: StrPath | None = None,
        *,
        with_weights: bool = False,
        xet: bool = False,
        image: str | None = None,
        runtime: StrPath | None = None,
        dry_run: Literal[True],
    ) -> PullPreview: ...

    def pull(
        self,
        target: StrPath | None = None,
        *,
        with_weights: bool = False,
        xet: bool = False,
        image: str | None = None,
        runtime: StrPath | None = None,
        dry_run: bool = False,
    ) -> PullResult | PullPreview:
        """Install or update the package or plain model `target`. An interrupted pull resumes.

        With `dry_run`, return what the pull would download, and change nothing. The errors that would stop the pull
        are then listed in the result, and not raised.
        """
        with self._begin_call() as services:
            package_target = self.parse_target(target)
            runtime_options = self.parse_runtime_options(image, runtime)
            if dry_run:
                return services.pull_previewer.preview(
                    package_target, with_weights=with_weights, runtime=runtime_options
                )
            return services.package_puller.pull(
                package_target, with_weights=with_weights, xet=xet, runtime=runtime_options
            )

    def list_packages(self) -> list[PackageSummary]:
        """Return the installed packages, and those whose first pull is unfinished.

        It needs no network, and it uses the engine only while the update of an unfinished `restart` is pending.
        """
        with self._begin_call() as services:
            services.update_activator.activate_ready_updates()
            return services.package_inventory.list_packages()

    # Servers

    def serve(
        self,
        target: StrPath | None = None,
        *,
        profile: str | None = None,
        name: str | None = None,
        port: int | None = None,
        host: str | None = None,
        device_id: int | Sequence[int] | None = None,
        args: Sequence[str] | None = None,
        env: Mapping[str, str | None] | None = None,
        online: bool = False,
        with_token: bool = False,
        restart: bool = False,
        force: bool = False,
        no_weights: bool = False,
        no_published_cache: bool = False,
        image: str | None = None,
        runtime: StrPath | None = None,
        refresh: bool = False,
        local_only: bool = False,
        wait: bool = False,
        detach: bool = False,
        follow: bool = False,
        timeout: float | None = None,
        reuse_cache: bool = False,
    ) -> RunningServer:
        """Pull what is missing, start the server of `target`, and return once it is ready.

        A running server with these settings is reused. The server keeps running after this process, unless the result
        is used in a `with` statement, which stops a server that this call has started. `args` go to the server, and a
        variable of `env` whose value is None is passed from the environment as a secret.
        """
        spec = ServerSpec.from_options(
            profile=profile,
            name=name,
            port=port,
            host=host,
            device_id=device_id,
            args=args,
            env=env,
            online=online,
            with_token=with_token,
            restart=restart,
            force=force,
            no_weights=no_weights,
            no_published_cache=no_published_cache,
        )
        options = StartOptions(
            wait=wait, detach=detach, follow=follow, timeout=timeout, refresh=refresh, reuse_cache=reuse_cache
        )
        with self._begin_call(local_only=local_only) as services:
            runtime_options = self.parse_runtime_options(image, runtime)
            result = services.server_operations.serve(self.parse_target(target), spec, options, runtime_options)
            return services.running_server_factory.create(result.server, stop_on_exit=result.is_new)

    def restart(
        self,
        target: StrPath | None = None,
        *,
        profile: str | None = None,
        name: str | None = None,
        port: int | None = None,
        host: str | None = None,
        device_id: int | Sequence[int] | None = None,
        args: Sequence[str] | None = None,
        env: Mapping[str, str | None] | None = None,
        online: bool = False,
        with_token: bool = False,
        restart: bool = False,
        force: bool = False,
        no_weights: bool = False,
        no_published_cache: bool = False,
        image: str | None = None,
        runtime: StrPath | None = None,
        refresh: bool = False,
        local_only: bool = False,
        wait: bool = False,
        detach: bool = False,
        follow: bool = False,
        timeout: float | None = None,
    ) -> RunningServer:
        """Replace the server of `target`, keep the settings that no argument changes, and return once it is ready.

        `env` changes only the variables that it names. `args` replaces the server's arguments, so an empty one removes
        them. If the new server fails, the old one is started again, and the error is raised.
        """
        changes = ServerSpec.from_options(
            profile=profile,
            name=name,
            port=port,
            host=host,
            device_id=device_id,
            args=args,
            env=env,
            online=online,
            with_token=with_token,
            restart=restart,
            force=force,
            no_weights=no_weights,
            no_published_cache=no_published_cache,
        )
        options = StartOptions(wait=wait, detach=detach, follow=follow, timeout=timeout, refresh=refresh)
        with self._begin_call(local_only=local_only) as services:
            runtime_options = self.parse_runtime_options(image, runtime)
            server = services.server_restarter.restart(
                self.parse_target(target),
                changes,
                options,
                runtime_options,
                clear_args=args is not None,
                on_start=services.running_server_factory.record_restart,
            )
            return services.running_server_factory.create(server, stop_on_exit=False)

    def stop(
        self,
        target: StrPath | None = None,
        *,
        profile: str | None = None,
        name: str | None = None,
        timeout: int = 120,
        all: bool = False,
    ) -> StopResults:
        """Stop and remove the user's servers of `target`, and return a list with one result for each.

        A server is killed after `timeout` seconds. With `all`, stop all the user's servers and stacks.
        """
        if all and (target or profile or name):
            raise UsageError("--all cannot be used with a package, --profile or --name", "Remove one of them.")
        if timeout < 0:
            raise UsageError(f"timeout must be at least 0 seconds, not {timeout}", "Correct or omit it.")
        with self._begin_call() as services:
            if all:
                return services.stack_stopper.stop_all(grace_seconds=timeout)
            package_target = services.package_lookup.get_recipe_package(self.parse_target(target))
            selected_servers = services.server_selector.select(package_target, profile, name)
            servers = select_standalone_servers(selected_servers, services.reporter)
            return StopResults(services.server_manager.stop_servers(servers, grace_seconds=timeout))

    def list_servers(self, *, all_users: bool = False) -> list[ServerStatus]:
        """Return the servers of the user or of `all_users`, followed by the gateways of the user's stacks."""
        with self._begin_call() as services:
            return services.overview_reader.read_overview(all_users=all_users).servers

    # Stacks

    def up(
        self, file: StrPath | None = None, *, update: bool = False, dry_run: bool = False, require_key: bool = False
    ) -> UpResult:
        """Serve the models of the stack `file` behind one URL, and return once all are ready.

        The stack keeps running after this process. The default file is tt-stack.yaml in the working directory.
        """
        options = UpOptions(Path(file) if file else None, update=update, dry_run=dry_run, require_key=require_key)
        with self._begin_call() as services:
            return services.stack_reconciler.reconcile(read_stack_file(options.path), options)

    def down(self, name: str | None = None, *, file: StrPath | None = None, forget_key: bool = False) -> DownResults:
        """Stop the stack `name`, or else that of `file`, and return a list with one result for each replica."""
        with self._begin_call() as services:
            return services.stack_stopper.stop_stack(name, Path(file) if file else None, forget_key=forget_key)

    # Evaluation

    @overload
    def bench(
        self,
        target: StrPath | None = None,
        *,
        profile: str | None = None,
        all_profiles: Literal[False] = False,
        name: str | None = None,
        base_url: str | None = None,
        model: str | None = None,
        isl: Sequence[int] = (),
        osl: Sequence[int] = (),
        users: Sequence[int] = (),
        requests: int | None = None,
        repeat: int = 1,
        compare: StrPath | None = None,
        out: StrPath | None = None,
        timeout: float = BENCH_TIMEOUT_SECONDS,
        on_result: Callable[[BenchResult], None] | None = None,
    ) -> BenchResult: ...

    @overload
    def bench(
        self,
        target: StrPath | None = None,
        *,
        profile: str | None = None,
        all_profiles: Literal[True],
        name: str | None = None,
        base_url: str | None = None,
        model: str | None = None,
        isl: Sequence[int] = (),
        osl: Sequence[int] = (),
        users: Sequence[int] = (),
        requests: int | None = None,
        repeat: int = 1,
        compare: StrPath | None = None,
        out: StrPath | None = None,
        timeout: float = BENCH_TIMEOUT_SECONDS,
        on_result: Callable[[BenchResult], None] | None = None,
    ) -> list[BenchResult]: ...

    def bench(
        self,
        target: StrPath | None = None,
        *,
        profile: str | None = None,
        all_profiles: bool = False,
        name: str | None = None,
        base_url: str | None = None,
        model: str | None = None,
        isl: Sequence[int] = (),
        osl: Sequence[int] = (),
        users: Sequence[int] = (),
        requests: int | None = None,
        repeat: int = 1,
        compare: StrPath | None = None,
        out: StrPath | None = None,
        timeout: float = BENCH_TIMEOUT_SECONDS,
        on_result: Callable[[BenchResult], None] | None = None,
    ) -> BenchResult | list[BenchResult]:
        """Measure the latency and throughput of `target`. A server that this call starts is stopped afterwards.

        A sweep that ends early or measures nothing raises, after `on_result` has received its finished rows.
        A regression from `compare` is returned, and the result's `raise_for_failure` raises it.
        With `all_profiles`, return a result for every profile that this host can run.
        """
        options = BenchOptions(
            profile=profile,
            name=name,
            base_url=base_url,
            model=model,
            isl=isl,
            osl=osl,
            users=users,
            requests=requests,
            repeat=repeat,
            timeout=timeout,
            baseline_path=Path(compare) if compare else None,
            output_directory=Path(out) if out else None,
        )
        with self._begin_call() as services:
            if all_profiles:
                return services.benchmark_runner.run_all_profiles(self.parse_target(target), options, on_result)
            return services.benchmark_runner.run(self.parse_target(target), options, on_result)

    @overload
    def qualify(
        self,
        target: StrPath | None = None,
        *,
        profile: str | None = None,
        all_profiles: Literal[False] = False,
        name: str | None = None,
        out: StrPath | None = None,
        scores: StrPath | None = None,
        max_tokens: int | None = None,
        timeout: float = QUALIFY_TIMEOUT_SECONDS,
        on_result: Callable[[QualifyResult], None] | None = None,
    ) -> QualifyResult: ...

    @overload
    def qualify(
        self,
        target: StrPath | None = None,
        *,
        profile: str | None = None,
        all_profiles: Literal[True],
        name: str | None = None,
        out: StrPath | None = None,
        scores: StrPath | None = None,
        max_tokens: int | None = None,
        timeout: float = QUALIFY_TIMEOUT_SECONDS,
        on_result: Callable[[QualifyResult], None] | None = None,
    ) -> list[QualifyResult]: ...

    def qualify(
        self,
        target: StrPath | None = None,
        *,
        profile: str | None = None,
        all_profiles: bool = False,
        name: str | None = None,
        out: StrPath | None = None,
        scores: StrPath | None = None,
        max_tokens: int | None = None,
        timeout: float = QUALIFY_TIMEOUT_SECONDS,
        on_result: Callable[[QualifyResult], None] | None = None,
    ) -> QualifyResult | list[QualifyResult]:
        """Check that `target` responds correctly, and write the evidence. A server that this call starts is stopped.

        A failed qualification is returned, with `qualified` false, and the result's `raise_for_failure` raises it.
        `on_result` receives each result, even that of an interrupted run.
        With `all_profiles`, return a result for every profile that this host can run.
        """
        options = QualifyOptions(
            profile=profile,
            name=name,
            output_directory=Path(out) if out else None,
            scores_path=Path(scores) if scores else None,
            max_tokens=max_tokens,
            timeout=timeout,
        )
        with self._begin_call() as services:
            if all_profiles:
                return services.qualifier.run_all_profiles(self.parse_target(target), options, on_result)
            return services.qualifier.run(self.parse_target(target), options, on_result)

    @contextmanager
    def _begin_call(self, *, local_only: bool = False) -> Iterator[Services]:
        """Run one public method: discard what an earlier call has cached, and convert each `OSError`."""
        services = self.services
        services.refresh()
        with services.storage.translate_os_errors(), services.remotes.disable_network(enabled=local_only):
            yield services
