"""Constructs the services that observe servers."""

from abc import abstractmethod
from functools import cached_property

from ttmodel.services.installation import InstallationServices
lazy from ttmodel.diagnostics.devices import DeviceChecker
lazy from ttmodel.diagnostics.doctor import Doctor
lazy from ttmodel.engine.servers import ServerRepository
lazy from ttmodel.servers.chat import ChatOpener, ChatServerProvider
lazy from ttmodel.servers.clients import InferenceClients
lazy from ttmodel.servers.examples import ExampleFinder
lazy from ttmodel.servers.hints import HintFormatter
lazy from ttmodel.servers.logs import LogReader
lazy from ttmodel.servers.manager import ServerManager
lazy from ttmodel.servers.occupancy import OccupancyInspector
lazy from ttmodel.servers.operations import ServerOperations
lazy from ttmodel.servers.readiness import ReadinessChecker
lazy from ttmodel.servers.requests import RequestBuilder
lazy from ttmodel.servers.reservations import ReservationManager
lazy from ttmodel.servers.routing import RequestRouter
lazy from ttmodel.servers.selection import ServerSelector
lazy from ttmodel.servers.startup import StartupWatcher
lazy from ttmodel.servers.status import StatusReader
lazy from ttmodel.servers.version_matching import VersionMatcher
lazy from ttmodel.servers.versions import ServerVersions


class ServerQueryServices(InstallationServices):
    """The services that observe servers."""

    @cached_property
    def server_repository(self) -> ServerRepository:
        return ServerRepository(engine=self.engine)

    @cached_property
    def server_versions(self) -> ServerVersions:
        return ServerVersions(storage=self.storage, is_allowed=lambda version: self.trust_policy.is_allowed(version))

    @cached_property
    def hints(self) -> HintFormatter:
        return HintFormatter(repository=self.server_repository, versions=self.server_versions)

    @cached_property
    def occupancy(self) -> OccupancyInspector:
        return OccupancyInspector(hints=self.hints)

    @cached_property
    def readiness(self) -> ReadinessChecker:
        return ReadinessChecker(engine=self.engine, network=self.network, storage=self.storage)

    @cached_property
    def status_reader(self) -> StatusReader:
        return StatusReader(
            engine=self.engine, network=self.network, storage=self.storage, host=self.host, readiness=self.readiness
        )

    @cached_property
    def startup_watcher(self) -> StartupWatcher:
        return StartupWatcher(
            engine=self.engine,
            repository=self.server_repository,
            readiness=self.readiness,
            hints=self.hints,
            storage=self.storage,
            reporter=self.reporter,
        )

    @cached_property
    def log_reader(self) -> LogReader:
        return LogReader(engine=self.engine, storage=self.storage, readiness=self.readiness, hints=self.hints)

    @cached_property
    def server_selector(self) -> ServerSelector:
        return ServerSelector(
            repository=self.server_repository,
            versions=self.server_versions,
            storage=self.storage,
            lookup=self.package_lookup,
        )

    @cached_property
    def inference_clients(self) -> InferenceClients:
        return InferenceClients(network=self.network, settings=self.settings, reporter=self.reporter)

    @cached_property
    def request_router(self) -> RequestRouter:
        return RequestRouter(
            repository=self.server_repository,
            storage=self.storage,
            versions=self.server_versions,
            readiness=self.readiness,
            clients=self.inference_clients,
            hints=self.hints,
            finalize_startup=lambda server: self.server_manager.finalize_startup(server),
        )

    @cached_property
    def request_builder(self) -> RequestBuilder:
        return RequestBuilder(
            settings=self.settings,
            storage=self.storage,
            router=self.request_router,
            clients=self.inference_clients,
            examples=ExampleFinder(storage=self.storage, versions=self.server_versions),
            reporter=self.reporter,
        )

    @cached_property
    def version_matcher(self) -> VersionMatcher:
        return VersionMatcher(
            lookup=self.package_lookup,
            locator=self.package_locator,
            runtime_selector=self.runtime_selector,
            versions=self.server_versions,
        )

    @cached_property
    def chat_server_provider(self) -> ChatServerProvider:
        return ChatServerProvider(
            router=self.request_router,
            selector=self.server_selector,
            matcher=self.version_matcher,
            operations=self.server_operations,
            manager=self.server_manager,
            hints=self.hints,
            reporter=self.reporter,
        )

    @cached_property
    def chat_opener(self) -> ChatOpener:
        return ChatOpener(
            settings=self.settings,
            repository=self.server_repository,
            provider=self.chat_server_provider,
            clients=self.inference_clients,
            hints=self.hints,
        )

    @cached_property
    def doctor(self) -> Doctor:
        return Doctor(
            engine=self.engine,
            repository=self.server_repository,
            devices=DeviceChecker(
                host=self.host, occupancy=self.occupancy, reservations=self.reservation_manager, hints=self.hints
            ),
            storage=self.storage,
            trust_policy=self.trust_policy,
            remotes=self.remotes,
        )

    @cached_property
    @abstractmethod
    def reservation_manager(self) -> ReservationManager:
        """Defined by `ServerLifecycleServices`, which depends on this class."""

    @cached_property
    @abstractmethod
    def server_manager(self) -> ServerManager:
        """Defined by `ServerLifecycleServices`, which depends on this class."""

    @cached_property
    @abstractmethod
    def server_operations(self) -> ServerOperations:
        """Defined by `ServerLifecycleServices`, which depends on this class."""
