"""Compares the image of a plain model with the requested one, and keeps it from running on the CPU unnoticed."""

import platform

from ttmodel.errors import Error, IncompatibleHostError, UsageError, suppress_and_log
from ttmodel.manifest.kinds import KINDS
from ttmodel.manifest.quantisation import is_same_quantisation
from ttmodel.manifest.reference import parse_reference
from ttmodel.packages.runtime_options import CPU_PROFILE, RuntimeOptions
from ttmodel.packages.targets import NameTarget, Target
lazy from ttmodel.config import read_config
lazy from ttmodel.engine.client import ContainerEngine
lazy from ttmodel.events import Reporter
lazy from ttmodel.host.inspector import HostInspector
lazy from ttmodel.launch.host_info import HostInfo
lazy from ttmodel.launch.scheduling import describe_accelerators
lazy from ttmodel.launch.vendors import make_missing_node_error
lazy from ttmodel.manifest.version import PackageVersion
lazy from ttmodel.packages.image_pins import find_engine_image_id
lazy from ttmodel.runtimes.default_images import get_host_arch, list_default_images
lazy from ttmodel.settings import Settings

_USE_CPU_FIX = "To run on the CPU instead, add `--profile cpu`, or `profile: cpu` in a stack."


class RuntimeSelector:
    """Decides whether the image that a plain model has is still the right one for the options and the host."""

    def __init__(self, *, settings: Settings, reporter: Reporter, host: HostInspector, engine: ContainerEngine) -> None:
        self._settings = settings
        self._reporter = reporter
        self._host = host
        self._engine = engine

    def is_satisfied(self, options: RuntimeOptions, version: PackageVersion) -> bool:
        """Return whether `version` has what `options` request. A tag that has moved in the engine does not match."""
        plain = version.plain
        if not plain:
            return not (options.image or options.runtime or options.quantisation or options.digest)
        if options.quantisation and not is_same_quantisation(options.quantisation, plain.quantisation):
            return False
        if options.runtime and not _matches_base_runtime(options.runtime, plain.runtime):
            return False
        if self.needs_cpu_image(options, version):
            return False
        if options.digest:
            return options.digest == version.manifest.image.digest
        if options.image:
            image_id = find_engine_image_id(self._engine, options.image)
            return options.image == plain.image and image_id in (None, *version.engine_ids)
        return True

    def needs_cpu_image(self, options: RuntimeOptions, version: PackageVersion) -> bool:
        """Return whether `options` request the CPU, and `version` has the default image of an accelerator."""
        return options.profile == CPU_PROFILE and version.manifest.arch != "cpu" and self._has_default_image(version)

    def needs_accelerator_image(self, options: RuntimeOptions, version: PackageVersion) -> bool:
        """Return whether `version` has the default image of the CPU, which neither `options` nor the host require."""
        if options.image or options.runtime or options.profile == CPU_PROFILE:
            return False
        return self._has_unused_accelerator(version)

    def is_default_image(self, reference: str | None, *, for_cuda: bool = False) -> bool:
        """Return whether `reference` is a default image for the CPU or, with `for_cuda`, for NVIDIA GPUs."""
        overrides = read_config(self._settings).images
        return reference in list_default_images(platform.machine(), overrides, for_cuda)

    def find_missing_node_error(self, version: PackageVersion) -> Error | None:
        """Return the error for a plain model that lacks an accelerator only because there is no device node."""
        host_info = self._host.info
        if not version.plain or host_info.nodes:
            return None
        archs = [arch for arch in host_info.archs_without_node if _can_run_on(version, arch)]
        if not archs or not self._has_default_image(version):
            return None
        return create_missing_node_error(host_info, archs[0])

    def check_cpu_fallback(self, version: PackageVersion, profile: str | None, image: str | None) -> None:
        """Raise an error or warn if `version` would use the CPU, and neither `profile` nor `image` requests that."""
        if profile == CPU_PROFILE or image:
            return
        error = self.find_missing_node_error(version)
        if error:
            raise error
        if self._has_unused_accelerator(version):
            accelerators = describe_accelerators(self._host.info)
            self._reporter.warn(
                f"{version.id} is installed for the CPU, although this host has {accelerators}. "
                f"`tt-model pull {version.id}`, or `tt-model up --update` for a stack, chooses its image again"
            )

    def warn_of_cpu_fallback(self, version: PackageVersion, profile: str | None, image: str | None) -> None:
        """Warn where `check_cpu_fallback` would raise, for a command that starts no server."""
        try:
            self.check_cpu_fallback(version, profile, image)
        except Error as error:
            if version.manifest.arch == "cpu":
                self._reporter.warn(f"{error.cause}, so this is the image for the CPU. {error.fix}")

    def _has_default_image(self, version: PackageVersion) -> bool:
        """Return whether `version` is a plain model whose image tt-model chose for the host."""
        plain = version.plain
        if not plain or plain.runtime or plain.explicit_image:
            return False
        if version.manifest.prebuilt:
            return True
        with suppress_and_log(Error):  # An installed model is served even if config.yaml is invalid.
            return self.is_default_image(plain.image, for_cuda=version.manifest.arch == "cuda")
        return False

    def _has_unused_accelerator(self, version: PackageVersion) -> bool:
        """Return whether `version` got the CPU image by default, and the host has an accelerator that may run it."""
        if not version.plain or version.manifest.arch != "cpu":
            return False
        return _can_run_on(version, get_host_arch(self._host.info)) and self._has_default_image(version)


def create_missing_node_error(host_info: HostInfo, arch: str) -> IncompatibleHostError:
    """Return the error for an accelerator of `arch` without a device node, whose fix also offers the CPU."""
    error = make_missing_node_error(host_info, arch)
    return IncompatibleHostError(error.cause, f"{error.fix} {_USE_CPU_FIX}")


def _can_run_on(version: PackageVersion, arch: str) -> bool:
    if KINDS[version.manifest.kind].loads_gguf:
        return arch == "cuda"  # No other accelerator has an image of llama.cpp.
    return arch != "cpu"


def _matches_base_runtime(target: Target, base_runtime: str | None) -> bool:
    """A staged directory never matches, because it may have been rebuilt."""
    if not isinstance(target, NameTarget):
        return False
    requested = target.reference
    with suppress_and_log(UsageError):
        actual = parse_reference(base_runtime or "")
        return requested.matches_id(actual.name) and requested.revision in (None, actual.revision)
    return False
