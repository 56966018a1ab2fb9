"""Runs the steps of a stack's plan, concurrently where they do not depend on each other."""

import itertools
import re
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial

from ttmodel.engine.servers import ServerInstance, ServerRepository
from ttmodel.errors import Error, suppress_and_log
from ttmodel.events import Reporter
from ttmodel.packages.installer import Installer
from ttmodel.packages.local_package import LocalPackage
from ttmodel.servers.manager import ServerManager
from ttmodel.servers.preparation import ServerPreparer
from ttmodel.servers.specs import get_startup_timeout
from ttmodel.servers.start_request import Reservation, StartRequest
from ttmodel.settings import Settings
from ttmodel.stacks.desired_state import DesiredModel, annotate_model_errors
from ttmodel.stacks.events import ProgressAggregator, add_replica_name
from ttmodel.stacks.observed_state import STARTING_ACTIONS, ObservedState
from ttmodel.stacks.replica_keys import add_generated_key
from ttmodel.stacks.spec.planner import PlanStep
from ttmodel.stacks.state import StackStateWriter
from ttmodel.stacks.traffic import GatewayTraffic
from ttmodel.storage import LocalStorage
from ttmodel.utils.concurrency import PriorityThreadPool

MAX_NAME_PART_LENGTH = 28
GATEWAY_CHECK_SECONDS = 1
"""A gateway that exits during a long download or startup is started again within this time."""


class _DependencyFailedError(Exception):
    """A task was skipped, because a task that it depends on has failed."""


@dataclass
class Rollout:
    """The steps to run for a stack, and their progress."""

    writer: StackStateWriter
    observed: ObservedState
    models: Mapping[str, DesiredModel]
    reservation_ids: frozenset[str]
    leases: ExitStack
    """Keeps the fetched versions from being garbage collected."""
    excluded_ports: frozenset[int] = frozenset()
    """The ports that no replica may use, in addition to the gateway's current port."""
    fetched_packages: dict[str, LocalPackage] = field(default_factory=dict)
    """By the name of the model."""
    errors: list[Error] = field(default_factory=list)
    completed_indexes: set[int] = field(default_factory=set)
    """The indexes in `observed.steps` of the steps that have succeeded."""

    def get_old_replica(self, step: PlanStep) -> ServerInstance | None:
        """Return the existing replica that `step` applies to, if any."""
        return self.observed.replicas[step.old.container] if step.old else None


class RolloutExecutor:
    """Fetches the packages of a rollout, and has `ServerManager` start, replace and remove its replicas."""

    def __init__(
        self,
        *,
        manager: ServerManager,
        preparer: ServerPreparer,
        installer: Installer,
        servers: ServerRepository,
        storage: LocalStorage,
        settings: Settings,
        reporter: Reporter,
    ) -> None:
        self._manager = manager
        self._preparer = preparer
        self._installer = installer
        self._servers = servers
        self._storage = storage
        self._settings = settings
        self._reporter = reporter

    def check_settings(self) -> None:
        """Raise `UsageError` if the startup timeout in the environment is invalid."""
        get_startup_timeout(None, self._settings)

    def run(self, rollout: Rollout, models_to_fetch: Sequence[DesiredModel]) -> None:
        """Run every step whose dependencies succeed, and collect the expected failures in `rollout.errors`.

        A model starts as soon as its files are fetched. No replica is removed until the files of all models are.
        """
        groups = _group_by_package(models_to_fetch)
        with closing(PriorityThreadPool(len(groups) + len(rollout.observed.steps), threading.Event())) as pool:
            fetch_futures = self._submit_fetches(pool, rollout, groups)
            futures = [*fetch_futures.values(), *self._submit_steps(pool, rollout, fetch_futures)]
            while wait(futures, GATEWAY_CHECK_SECONDS).not_done:
                with suppress_and_log(Error):
                    rollout.writer.get_status()
        for future in futures:
            with suppress_and_log(Error, _DependencyFailedError):
                future.result()

    def wait_for_models(self, rollout: Rollout) -> None:
        """Wait until each model has a ready replica. An unchanged one may have failed while others were changed."""
        for model_name in rollout.models:
            names = [name for name, record in rollout.writer.state.members.items() if record.model == model_name]
            status = rollout.writer.get_status()
            if names and not any(status.get_replica_status(name).ready for name in names):
                with annotate_model_errors(model_name):
                    self._create_traffic(rollout, model_name).wait_until_routed(names[0])

    def _submit_fetches(
        self, pool: PriorityThreadPool, rollout: Rollout, groups: Sequence[Sequence[DesiredModel]]
    ) -> dict[str, Future[None]]:
        """Return the future of each model's fetch, by the model's name."""
        futures = {}
        with self._reporter.intercept(ProgressAggregator().transform):
            for models in groups:
                task = partial(self._fetch_package, rollout, models)
                future = pool.submit(partial(self._run_task, rollout, models[0].name, (), task))
                for model in models:
                    futures[model.name] = future
        return futures

    def _submit_steps(
        self, pool: PriorityThreadPool, rollout: Rollout, fetch_futures: Mapping[str, Future[None]]
    ) -> list[Future[None]]:
        futures: list[Future[None]] = []
        replica_names = self._choose_replica_names(rollout)
        for index, step in enumerate(rollout.observed.steps):
            dependencies = [futures[previous_index] for previous_index in step.after]
            for model_name, fetch_future in fetch_futures.items():
                if model_name == step.model or step.action == "remove":
                    dependencies.append(fetch_future)
            task = partial(self._run_step, rollout, index, replica_names[index])
            futures.append(pool.submit(partial(self._run_task, rollout, step.model, dependencies, task)))
        return futures

    def _run_task(
        self, rollout: Rollout, model_name: str, dependencies: Sequence[Future[None]], task: Callable[[], None]
    ) -> None:
        if any(dependency.exception() for dependency in dependencies):
            raise _DependencyFailedError
        try:
            with annotate_model_errors(model_name), self._storage.translate_os_errors():
                task()
        except Error as error:
            rollout.errors.append(error)
            raise

    def _fetch_package(self, rollout: Rollout, models: Sequence[DesiredModel]) -> None:
        first_model = models[0]
        with self._reporter.scope(first_model.version.id):
            package = self._preparer.fetch(first_model.package, first_model.spec, rollout.leases)
            if not self._storage.index.get_if_valid(package.version.id):
                self._installer.activate(package)
        for model in models:
            rollout.fetched_packages[model.name] = package

    def _choose_replica_names(self, rollout: Rollout) -> list[str]:
        """Return for each step the name of the replica that it starts, or else of the one that it applies to."""
        used_names = {server.instance_name for server in self._servers.list_user_servers(cached=True)}
        names = []
        for step in rollout.observed.steps:
            old_replica = rollout.get_old_replica(step)
            if old_replica and step.action != "replace":
                name = old_replica.display_name
            else:
                name = _choose_unused_name(rollout.writer.store.name, step.model, used_names)
                used_names.add(name)
            names.append(name)
        return names

    def _run_step(self, rollout: Rollout, index: int, replica_name: str) -> None:
        step = rollout.observed.steps[index]
        old_replica = rollout.get_old_replica(step)
        traffic = self._create_traffic(rollout, step.model)
        with self._reporter.intercept(partial(add_replica_name, replica_name)):
            if step.action in STARTING_ACTIONS:
                with self._reporter.scope(rollout.models[step.model].version.id):
                    self._start_replica(rollout, step, replica_name, traffic)
            elif old_replica:
                with self._reporter.scope(old_replica.package_id):
                    self._keep_or_remove_replica(rollout, step, old_replica, traffic)
        rollout.completed_indexes.add(index)

    def _start_replica(self, rollout: Rollout, step: PlanStep, replica_name: str, traffic: GatewayTraffic) -> None:
        model = rollout.models[step.model]
        package = rollout.fetched_packages[step.model]
        spec = replace(model.spec, name=replica_name)
        if model.generates_key:
            spec = add_generated_key(spec)
        request = StartRequest(version=package.version, image_id=package.image_id, profile=model.profile, spec=spec)
        reservation = Reservation(
            container_ids=rollout.reservation_ids,
            device_ids=tuple(node.id for node in step.nodes),
            excluded_ports=rollout.excluded_ports | {rollout.writer.state.port},
            cancel_event=rollout.writer.cancel_event,
        )
        old_replica = rollout.get_old_replica(step)
        if old_replica:
            self._manager.replace(
                old_replica, request, reservation=reservation, traffic=traffic, in_place=step.in_place
            )
        else:
            self._manager.start(request, reservation=reservation, traffic=traffic)

    def _keep_or_remove_replica(
        self, rollout: Rollout, step: PlanStep, replica: ServerInstance, traffic: GatewayTraffic
    ) -> None:
        if step.action == "remove":
            self._manager.remove_replica(replica, traffic)
            return
        # The gateway restarts a serving replica by itself. One that is booting is from an interrupted `up`.
        if rollout.writer.state.members[replica.name].role == "booting":
            self._manager.complete_startup(replica, traffic)
        traffic.wait_until_routed(replica.name)

    def _create_traffic(self, rollout: Rollout, model_name: str) -> GatewayTraffic:
        return GatewayTraffic(
            writer=rollout.writer,
            model_name=model_name,
            startup_timeout=get_startup_timeout(None, self._settings),
            reporter=self._reporter,
        )


def _group_by_package(models: Sequence[DesiredModel]) -> list[list[DesiredModel]]:
    """Group the models that share a `ResolvedPackage`, so that each package is fetched once."""
    groups: list[list[DesiredModel]] = []
    for model in models:
        for group in groups:
            if group[0].package is model.package:
                group.append(model)
                break
        else:
            groups.append([model])
    return groups


def _choose_unused_name(stack_name: str, model_name: str, used_names: Collection[str | None]) -> str:
    """Return STACK.MODEL.N with the lowest N that is not in `used_names`."""
    parts = [re.sub(r"[^A-Za-z0-9_.-]", "-", part)[:MAX_NAME_PART_LENGTH] for part in (stack_name, model_name)]
    prefix = ".".join(parts)
    candidates = (f"{prefix}.{number}" for number in itertools.count(1))
    return next(name for name in candidates if name not in used_names)
