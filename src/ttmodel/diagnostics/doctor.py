"""Runs all the checks of `doctor`."""

from collections.abc import Iterator

from ttmodel.diagnostics.devices import DeviceChecker
from ttmodel.diagnostics.report import CheckResult, DoctorReport
from ttmodel.diagnostics.storage import check_disks, check_permissions, check_records
from ttmodel.engine.client import ContainerEngine
from ttmodel.engine.servers import ServerInstance, ServerRepository
from ttmodel.errors import Error, RemoteNotFoundError, suppress_and_log
from ttmodel.launch.vendors import EngineCapabilities
from ttmodel.packages.policy import TrustPolicy
from ttmodel.remotes.access import RemoteAccess
from ttmodel.storage import LocalStorage
from ttmodel.utils.formatting import format_list


class Doctor:
    """Checks the engine, the devices, the store, the trust policy and the Hub."""

    def __init__(
        self,
        *,
        engine: ContainerEngine,
        repository: ServerRepository,
        devices: DeviceChecker,
        storage: LocalStorage,
        trust_policy: TrustPolicy,
        remotes: RemoteAccess,
    ) -> None:
        self._engine = engine
        self._repository = repository
        self._devices = devices
        self._storage = storage
        self._trust_policy = trust_policy
        self._remotes = remotes

    def run_checks(self) -> DoctorReport:
        """Return the result of every check, and the host's devices. It changes nothing."""
        instances: list[ServerInstance] = []
        runtime: EngineCapabilities | None = None
        try:
            engine_check = self._describe_engine()
            instances = self._repository.list_reserving()
            runtime = self._engine.runtime
        except Error as error:
            engine_check = CheckResult.from_error("engine", error)
        checks = [
            engine_check,
            *self._devices.check_accelerators(runtime),
            *check_disks(self._storage, self._engine.info.data_root if runtime else None),
            *check_permissions(self._storage),
            *self._devices.check_reservations(instances),
            *check_records(self._storage),
            *self._check_trust_policy(),
            *self._check_hub(),
        ]
        return DoctorReport(checks, self._devices.list_devices(instances))

    def _describe_engine(self) -> CheckResult:
        info = self._engine.info
        details = [f"{info.name} {info.version} at {self._engine.address}"]
        if info.rootless:
            details.append("rootless")
        if info.containerd_store:
            details.append("containerd store")
        return CheckResult("engine", "ok", format_list(details))

    def _check_trust_policy(self) -> Iterator[CheckResult]:
        """While a policy is corrupt or unreadable, every package is rejected."""
        try:
            self._trust_policy.list_rules()
        except Error as error:
            yield CheckResult.from_error("trust", error)

    def _check_hub(self) -> Iterator[CheckResult]:
        """A failure is only a warning, because installed packages can be served without the Hub."""
        try:
            hub = self._remotes.hub
            token = hub.token
        except Error as error:
            yield CheckResult.from_error("token", error, "warning")
            return
        user_name = None
        is_reachable = True
        try:
            with suppress_and_log(RemoteNotFoundError):
                user_name = hub.get_user_name()
            yield CheckResult("hub", "ok", f"{hub.endpoint} is reachable")
        except Error as error:
            is_reachable = False
            yield CheckResult.from_error("hub", error, "warning")
        if not token:
            yield CheckResult("token", "ok", "not set; public repos do not need one")
        elif not is_reachable:
            yield CheckResult("token", "ok", f"from {token.source}, not verified")
        elif user_name:
            yield CheckResult("token", "ok", f"belongs to {user_name}, from {token.source}")
        else:
            detail = f"the Hub rejects the token from {token.source}"
            yield CheckResult("token", "warning", detail, "Run `tt-model login`.")
