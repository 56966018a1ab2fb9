"""Runs an evaluation for every profile that the host can run, as `--all-profiles` does."""

from collections.abc import Callable, Sequence
from pathlib import Path
from urllib.parse import quote

from ttmodel.errors import Error, IncompatibleHostError, UsageError
from ttmodel.utils.formatting import format_list
lazy from ttmodel.events import Reporter
lazy from ttmodel.host.inspector import HostInspector
lazy from ttmodel.launch.scheduling import describe_accelerators
lazy from ttmodel.packages.info import PackageInspector
lazy from ttmodel.packages.targets import NameTarget, Target
lazy from ttmodel.servers.selection import ServerSelector


class ProfileSelector:
    """Selects the profiles of a package that this host can evaluate."""

    def __init__(
        self,
        *,
        server_selector: ServerSelector,
        package_inspector: PackageInspector,
        host: HostInspector,
        reporter: Reporter,
    ) -> None:
        self._server_selector = server_selector
        self._package_inspector = package_inspector
        self._host = host
        self._reporter = reporter

    def select_profiles(self, target: Target | None) -> tuple[Target | None, list[str]]:
        """Return `target`, or else the package that is running, and the names of its runnable profiles."""
        if target is None:
            running_servers = [server for server in self._server_selector.select(None, None, None) if server.is_active]
            if running_servers:
                target = NameTarget.from_id(running_servers[0].package_id)
        package = self._package_inspector.inspect(target)
        runnable_names = list(package.runnable_profiles)
        host_description = f"this host, which has {describe_accelerators(self._host.info)}"
        if not runnable_names:
            raise IncompatibleHostError(
                f"No profile of {package.id} fits {host_description}",
                "Run the command on a host that has the hardware.",
            )
        other_names = [profile.name for profile in package.manifest.profiles if profile.name not in runnable_names]
        if other_names:
            self._reporter.warn(
                f"Leaving out the profiles that do not fit {host_description}: {format_list(other_names)}"
            )
        return target, runnable_names


def check_all_profiles_options(**values_by_option: object) -> None:
    """Raise `UsageError` if one of the options is set, because it applies to a single profile."""
    flags = [f"--{option.replace('_', '-')}" for option, value in values_by_option.items() if value]
    if flags:
        raise UsageError(f"--all-profiles cannot be combined with {format_list(flags)}", "Run one profile at a time.")


def check_baseline_directory(baseline_path: Path | None) -> None:
    """Raise `UsageError` unless `baseline_path` can contain a result for every profile."""
    if baseline_path and not baseline_path.is_dir():
        raise UsageError(f"{baseline_path} is not a directory", "Give the directory that --all-profiles --out wrote.")


def get_profile_directory(parent: Path | None, profile: str) -> Path | None:
    """Return the subdirectory of `parent` for `profile`. The name comes from a manifest, so it is escaped."""
    if parent is None:
        return None
    name = quote(profile, safe="")
    if name.startswith("."):
        name = name.replace(".", "%2E")
    return parent / name


def run_for_profiles[Result](
    profiles: Sequence[str], run: Callable[[str], Result], report_progress: Callable[[str], None]
) -> list[Result]:
    """Return `run(profile)` for every profile. A failure stops no other profile, and all are raised at the end."""
    results = []
    errors_by_profile = {}
    for number, profile in enumerate(profiles, 1):
        report_progress(f"Profile {profile} ({number} of {len(profiles)})")
        try:
            results.append(run(profile))
        except Error as error:
            errors_by_profile[profile] = error
    if not errors_by_profile:
        return results
    errors = errors_by_profile.values()
    cause = f"{len(errors)} of {len(profiles)} profiles failed: {format_list(errors_by_profile)}"
    fix = " ".join(dict.fromkeys(error.fix for error in errors))
    evidence = [*(f"{profile}: {error.cause}", *error.evidence) for profile, error in errors_by_profile.items()]
    if all(isinstance(error, UsageError) for error in errors):
        raise UsageError(cause, fix, evidence)
    raise IncompatibleHostError(cause, fix, evidence)
