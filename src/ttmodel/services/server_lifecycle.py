"""Constructs the services that start and stop servers."""

from functools import cached_property

from ttmodel.services.server_queries import ServerQueryServices
lazy from ttmodel.servers.allocator import DeviceAllocator
lazy from ttmodel.servers.cache_trials import CacheTrialTracker
lazy from ttmodel.servers.device_reset import DeviceResetter
lazy from ttmodel.servers.finalizer import StartupFinalizer
lazy from ttmodel.servers.handles import RunningServerFactory
lazy from ttmodel.servers.history import ServerHistory
lazy from ttmodel.servers.launcher import LaunchFactory
lazy from ttmodel.servers.manager import ServerManager
lazy from ttmodel.servers.operations import ServerOperations
lazy from ttmodel.servers.preflight import PreflightChecker
lazy from ttmodel.servers.preparation import ServerPreparer
lazy from ttmodel.servers.preview import LaunchPreviewer, PlacementPreviewer
lazy from ttmodel.servers.recovery import RecoveryPlanner
lazy from ttmodel.servers.reservations import ReservationManager
lazy from ttmodel.servers.restart import RestartPlanner, ServerRestarter
lazy from ttmodel.servers.reuse import RunningServerMatcher, ServerReuser
lazy from ttmodel.servers.starter import ServerStarter
lazy from ttmodel.servers.stopper import ServerStopper
lazy from ttmodel.servers.updates import UpdateActivator
lazy from ttmodel.servers.waiter import StartupWaiter


class ServerLifecycleServices(ServerQueryServices):
    """The services that start and stop servers."""

    @cached_property
    def server_manager(self) -> ServerManager:
        return ServerManager(
            repository=self.server_repository,
            stopper=self._server_stopper,
            finalizer=self._startup_finalizer,
            get_starter=self._create_provider(lambda: self._server_starter),
            get_waiter=self._create_provider(lambda: self._startup_waiter),
            get_cache_trials=self._create_provider(lambda: self._cache_trial_tracker),
            get_recovery_planner=self._create_provider(lambda: self._recovery_planner),
            storage=self.storage,
            reporter=self.reporter,
        )

    @cached_property
    def server_operations(self) -> ServerOperations:
        return ServerOperations(
            resolver=self.resolver,
            preflight=self._preflight_checker,
            history=self._server_history,
            matcher=self._running_server_matcher,
            reuser=self._server_reuser,
            preparer=self.server_preparer,
            manager=self.server_manager,
            updates=self.update_activator,
            reporter=self.reporter,
        )

    @cached_property
    def server_restarter(self) -> ServerRestarter:
        return ServerRestarter(
            planner=self._restart_planner,
            resolver=self.resolver,
            history=self._server_history,
            preparer=self.server_preparer,
            manager=self.server_manager,
            updates=self.update_activator,
            storage=self.storage,
            reporter=self.reporter,
        )

    @cached_property
    def running_server_factory(self) -> RunningServerFactory:
        return RunningServerFactory(
            repository=self.server_repository,
            status_reader=self.status_reader,
            manager=self.server_manager,
            storage=self.storage,
        )

    @cached_property
    def update_activator(self) -> UpdateActivator:
        return UpdateActivator(
            storage=self.storage,
            get_repository=self._create_provider(lambda: self.server_repository),
            get_readiness=self._create_provider(lambda: self.readiness),
            get_installer=self._create_provider(lambda: self.installer),
        )

    @cached_property
    def reservation_manager(self) -> ReservationManager:
        return ReservationManager(engine=self.engine, repository=self.server_repository, host=self.host)

    @cached_property
    def device_allocator(self) -> DeviceAllocator:
        return DeviceAllocator(
            engine=self.engine,
            repository=self.server_repository,
            occupancy=self.occupancy,
            reservations=self.reservation_manager,
            host=self.host,
            reporter=self.reporter,
        )

    @cached_property
    def server_preparer(self) -> ServerPreparer:
        return ServerPreparer(
            resolver=self.resolver,
            installer=self.installer,
            hasher=self.file_hasher,
            compile_caches=self.compile_cache_manager,
            mounts=self.mount_manager,
            host=self.host,
            settings=self.settings,
            reporter=self.reporter,
        )

    @cached_property
    def launch_factory(self) -> LaunchFactory:
        return LaunchFactory(
            mounts=self.mount_manager,
            weights_resolver=self.weights_resolver,
            host=self.host,
            storage=self.storage,
            settings=self.settings,
        )

    @cached_property
    def launch_previewer(self) -> LaunchPreviewer:
        return LaunchPreviewer(
            resolver=self.resolver,
            runtime_selector=self.runtime_selector,
            history=self._server_history,
            placement_previewer=self._placement_previewer,
            launch_factory=self.launch_factory,
            settings=self.settings,
            reporter=self.reporter,
        )

    @cached_property
    def _placement_previewer(self) -> PlacementPreviewer:
        return PlacementPreviewer(
            engine=self.engine,
            repository=self.server_repository,
            occupancy=self.occupancy,
            host=self.host,
            reporter=self.reporter,
        )

    @cached_property
    def _preflight_checker(self) -> PreflightChecker:
        return PreflightChecker(
            allocator=self.device_allocator,
            runtime_selector=self.runtime_selector,
            host=self.host,
            settings=self.settings,
        )

    @cached_property
    def _server_history(self) -> ServerHistory:
        return ServerHistory(
            repository=self.server_repository,
            readiness=self.readiness,
            hints=self.hints,
            host=self.host,
            settings=self.settings,
            reporter=self.reporter,
        )

    @cached_property
    def _running_server_matcher(self) -> RunningServerMatcher:
        return RunningServerMatcher(
            repository=self.server_repository,
            updates=self.update_activator,
            host=self.host,
            storage=self.storage,
            settings=self.settings,
            reporter=self.reporter,
        )

    @cached_property
    def _server_reuser(self) -> ServerReuser:
        return ServerReuser(
            matcher=self._running_server_matcher,
            manager=self.server_manager,
            status_reader=self.status_reader,
            readiness=self.readiness,
            hints=self.hints,
            reporter=self.reporter,
        )

    @cached_property
    def _restart_planner(self) -> RestartPlanner:
        return RestartPlanner(
            repository=self.server_repository,
            selector=self.server_selector,
            lookup=self.package_lookup,
            preflight=self._preflight_checker,
            versions=self.server_versions,
            hints=self.hints,
            host=self.host,
        )

    @cached_property
    def _server_starter(self) -> ServerStarter:
        return ServerStarter(
            engine=self.engine,
            repository=self.server_repository,
            allocator=self.device_allocator,
            launch_factory=self.launch_factory,
            preparer=self.server_preparer,
            stopper=self._server_stopper,
            finalizer=self._startup_finalizer,
            host=self.host,
            storage=self.storage,
            reporter=self.reporter,
        )

    @cached_property
    def _startup_waiter(self) -> StartupWaiter:
        return StartupWaiter(
            watcher=self.startup_watcher,
            finalizer=self._startup_finalizer,
            stopper=self._server_stopper,
            hints=self.hints,
            storage=self.storage,
            settings=self.settings,
            reporter=self.reporter,
        )

    @cached_property
    def _startup_finalizer(self) -> StartupFinalizer:
        return StartupFinalizer(
            engine=self.engine,
            repository=self.server_repository,
            readiness=self.readiness,
            updates=self.update_activator,
            storage=self.storage,
        )

    @cached_property
    def _server_stopper(self) -> ServerStopper:
        return ServerStopper(
            engine=self.engine,
            repository=self.server_repository,
            readiness=self.readiness,
            finalizer=self._startup_finalizer,
            resetter=self._device_resetter,
            log_reader=self.log_reader,
            storage=self.storage,
            reporter=self.reporter,
        )

    @cached_property
    def _device_resetter(self) -> DeviceResetter:
        return DeviceResetter(
            engine=self.engine,
            repository=self.server_repository,
            occupancy=self.occupancy,
            reservations=self.reservation_manager,
            host=self.host,
            storage=self.storage,
            reporter=self.reporter,
        )

    @cached_property
    def _cache_trial_tracker(self) -> CacheTrialTracker:
        return CacheTrialTracker(compile_caches=self.compile_cache_manager)

    @cached_property
    def _recovery_planner(self) -> RecoveryPlanner:
        return RecoveryPlanner(
            repository=self.server_repository,
            versions=self.server_versions,
            trust_policy=self.trust_policy,
            resolver=self.resolver,
            preparer=self.server_preparer,
            host=self.host,
            storage=self.storage,
        )
