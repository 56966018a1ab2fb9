"""Checks that this host can run all the models of a stack together. This changes nothing."""

from collections.abc import Sequence

from ttmodel.events import Reporter
from ttmodel.host.inspector import HostInspector
from ttmodel.launch.scheduling import choose_nodes
from ttmodel.launch.vendors import find_hugepages_error
from ttmodel.manifest.hardware import VENDORS
from ttmodel.packages.installer import Installer
from ttmodel.packages.local_package import InstallOptions
from ttmodel.packages.planner import InstallPlan, InstallPlanner
from ttmodel.servers.allocator import DeviceAllocator
from ttmodel.servers.preparation import check_driver_version
from ttmodel.servers.reservations import ReservationManager
from ttmodel.stacks.desired_state import DesiredModel, annotate_model_errors


class StackHostChecker:
    """Checks the drivers, devices, huge pages and disk space that the models of a stack need."""

    def __init__(
        self,
        *,
        installer: Installer,
        install_planner: InstallPlanner,
        allocator: DeviceAllocator,
        reservations: ReservationManager,
        host: HostInspector,
        reporter: Reporter,
    ) -> None:
        self._installer = installer
        self._install_planner = install_planner
        self._allocator = allocator
        self._reservations = reservations
        self._host = host
        self._reporter = reporter

    def check(self, models: Sequence[DesiredModel], models_to_fetch: Sequence[DesiredModel]) -> int:
        """Raise the first problem, or return the number of bytes to fetch.

        All `models` share the huge pages. The other checks apply only to `models_to_fetch`.
        """
        self._check_hugepages(models)
        install_plans = []
        for model in models_to_fetch:
            with annotate_model_errors(model.name):
                self._check_devices(model)
                install_plans.append(self._plan_installation(model))
        return self._install_planner.check_space_for_all(install_plans)

    def _check_hugepages(self, models: Sequence[DesiredModel]) -> None:
        requirements = [model.requirement for model in models if VENDORS.get(model.requirement.arch) == "tenstorrent"]
        if not requirements:
            return
        chip_count = sum(requirement.chips * requirement.replicas for requirement in requirements)
        error = find_hugepages_error(self._host.info, chip_count)
        if error:
            raise error

    def _check_devices(self, model: DesiredModel) -> None:
        arch = model.version.manifest.arch
        check_driver_version(self._host.info, model.version, model.spec)
        nodes = choose_nodes(self._host.info, arch, model.profile.chips, ())
        self._allocator.check_host(arch, nodes)
        self._reservations.check_gpu_support(nodes)

    def _plan_installation(self, model: DesiredModel) -> InstallPlan:
        with self._reporter.scope(model.version.id):
            plan = self._installer.plan(model.package, InstallOptions(weights=True, require_all_blobs=False))
        plan.raise_first_error()
        return plan
