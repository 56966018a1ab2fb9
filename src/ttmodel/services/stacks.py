"""Constructs the services of stacks."""

from functools import cached_property, partial
from typing import Self

from ttmodel.services.server_lifecycle import ServerLifecycleServices
from ttmodel.settings import Settings
lazy from ttmodel.stacks.access import AccessManager
lazy from ttmodel.stacks.desired_state import DesiredStateBuilder
lazy from ttmodel.stacks.foreground import ForegroundRunner
lazy from ttmodel.stacks.gateway_control import GatewayController
lazy from ttmodel.stacks.host_checks import StackHostChecker
lazy from ttmodel.stacks.lock_updates import LockUpdater
lazy from ttmodel.stacks.logs import LogSelector
lazy from ttmodel.stacks.observed_state import StackObserver
lazy from ttmodel.stacks.planning import StackPlanner
lazy from ttmodel.stacks.preflight import StackPreflight
lazy from ttmodel.stacks.reconciler import StackReconciler
lazy from ttmodel.stacks.recovery import ReplicaRecovery
lazy from ttmodel.stacks.replica_supervisor import ReplicaSupervisor
lazy from ttmodel.stacks.repository import StackRepository
lazy from ttmodel.stacks.rollback import StackRollback
lazy from ttmodel.stacks.rollout import RolloutExecutor
lazy from ttmodel.stacks.shutdown import StackStopper
lazy from ttmodel.stacks.starters import StarterInstaller
lazy from ttmodel.stacks.status import OverviewReader
lazy from ttmodel.stacks.supervisor import ReplicaSupervisorFactory
lazy from ttmodel.stacks.versions import StackVersionResolver


class StackServices(ServerLifecycleServices):
    """The services of stacks."""

    @cached_property
    def stack_repository(self) -> StackRepository:
        return StackRepository(storage=self.storage, servers=self.server_repository, reporter=self.reporter)

    @cached_property
    def stack_version_resolver(self) -> StackVersionResolver:
        return StackVersionResolver(
            resolver=self.resolver,
            locator=self.package_locator,
            lookup=self.package_lookup,
            runtime_selector=self.runtime_selector,
            storage=self.storage,
            remotes=self.remotes,
            reporter=self.reporter,
        )

    @cached_property
    def gateway_controller(self) -> GatewayController:
        return GatewayController(settings=self._settings_without_api_key, storage=self.storage)

    @cached_property
    def stack_reconciler(self) -> StackReconciler:
        # TT_MODEL_API_KEY is the key of the stack's clients. It must reach no replica, so only `access` may see it.
        access = AccessManager(settings=self.settings, storage=self.storage, reporter=self.reporter)
        return self._copy_without_api_key()._create_stack_reconciler(access)

    @cached_property
    def stack_stopper(self) -> StackStopper:
        return StackStopper(
            stacks=self.stack_repository,
            servers=self.server_repository,
            manager=self.server_manager,
            storage=self.storage,
            reporter=self.reporter,
        )

    @cached_property
    def foreground_runner(self) -> ForegroundRunner:
        return ForegroundRunner(
            reconciler=self.stack_reconciler,
            stopper=self.stack_stopper,
            stacks=self.stack_repository,
            gateway=self.gateway_controller,
            reporter=self.reporter,
        )

    @cached_property
    def replica_supervisor_factory(self) -> ReplicaSupervisorFactory:
        recovery = ReplicaRecovery(
            manager=self.server_manager,
            servers=self.server_repository,
            status_reader=self.status_reader,
            host=self.host,
            storage=self.storage,
            remotes=self.remotes,
        )
        return partial(
            ReplicaSupervisor,
            servers=self.server_repository,
            readiness=self.readiness,
            manager=self.server_manager,
            recovery=recovery,
            network=self.network,
        )

    @cached_property
    def overview_reader(self) -> OverviewReader:
        return OverviewReader(
            servers=self.server_repository,
            status_reader=self.status_reader,
            manager=self.server_manager,
            reservations=self.reservation_manager,
            stacks=self.stack_repository,
            hints=self.hints,
            network=self.network,
        )

    @cached_property
    def log_selector(self) -> LogSelector:
        return LogSelector(
            servers=self.server_repository,
            selector=self.server_selector,
            lookup=self.package_lookup,
            log_reader=self.log_reader,
            storage=self.storage,
        )

    @cached_property
    def _settings_without_api_key(self) -> Settings:
        environ = {name: value for name, value in self.settings.environ.items() if name != "TT_MODEL_API_KEY"}
        return Settings(frozendict(environ))

    def _copy_without_api_key(self) -> Self:
        """Return services that share these adapters, and whose settings have no TT_MODEL_API_KEY."""
        services = type(self)(settings=self._settings_without_api_key, reporter=self.reporter)
        services.network = self.network
        services.storage = self.storage
        services.remotes = self.remotes
        services.host = self.host
        services.engine = self.engine
        return services

    def _create_stack_reconciler(self, access: AccessManager) -> StackReconciler:
        observer = StackObserver(
            servers=self.server_repository,
            occupancy=self.occupancy,
            readiness=self.readiness,
            reservations=self.reservation_manager,
            host=self.host,
            settings=self.settings,
            reporter=self.reporter,
        )
        executor = RolloutExecutor(
            manager=self.server_manager,
            preparer=self.server_preparer,
            installer=self.installer,
            servers=self.server_repository,
            storage=self.storage,
            settings=self.settings,
            reporter=self.reporter,
        )
        rollback = StackRollback(
            executor=executor,
            observer=observer,
            stopper=self.stack_stopper,
            server_versions=self.server_versions,
            resolver=self.resolver,
            storage=self.storage,
            reporter=self.reporter,
        )
        return StackReconciler(
            planner=self._create_stack_planner(access, observer),
            executor=executor,
            rollback=rollback,
            lock_updater=LockUpdater(installer=self.installer, storage=self.storage),
            access=access,
            gateway=self.gateway_controller,
            stacks=self.stack_repository,
            reporter=self.reporter,
        )

    def _create_stack_planner(self, access: AccessManager, observer: StackObserver) -> StackPlanner:
        desired_state = DesiredStateBuilder(
            version_resolver=self.stack_version_resolver,
            resolver=self.resolver,
            runtime_selector=self.runtime_selector,
            host=self.host,
            settings=self.settings,
            reporter=self.reporter,
        )
        host_checker = StackHostChecker(
            installer=self.installer,
            install_planner=self.install_planner,
            allocator=self.device_allocator,
            reservations=self.reservation_manager,
            host=self.host,
            reporter=self.reporter,
        )
        return StackPlanner(
            preflight=StackPreflight(
                stacks=self.stack_repository, servers=self.server_repository, reporter=self.reporter
            ),
            access=access,
            desired_state=desired_state,
            observer=observer,
            host_checker=host_checker,
            starters=StarterInstaller(lookup=self.package_lookup, puller=self.package_puller, storage=self.storage),
            manager=self.server_manager,
        )
