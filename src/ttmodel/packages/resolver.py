"""Turns a target into a `ResolvedPackage`, which is the only form of a package that can be installed or served."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from ttmodel.errors import Error, RemoteUnavailableError, TrustPolicyError, suppress_and_log
from ttmodel.packages.archives import get_archived_version, list_expected_files
from ttmodel.packages.candidates import PackageCandidate, ResolvedPackage
from ttmodel.packages.policy import Signer, TrustPolicy
from ttmodel.packages.runtime_options import DEFAULT_RUNTIME_OPTIONS, RuntimeOptions
lazy from ttmodel.events import Reporter
lazy from ttmodel.manifest.file import File
lazy from ttmodel.manifest.version import PackageVersion
lazy from ttmodel.packages.local_builds import LocalBuilder
lazy from ttmodel.packages.locator import PackageLocator
lazy from ttmodel.packages.metadata import MetadataResolver
lazy from ttmodel.packages.targets import Target
lazy from ttmodel.remotes.access import RemoteAccess
lazy from ttmodel.remotes.archive import ArchiveSource


@dataclass(frozen=True)
class PolicyReport:
    """The result of the trust policy for one version."""

    package: PackageCandidate
    """It is a `ResolvedPackage` if `error` is None."""
    error: Error | None
    signers: list[Signer]


class Resolver:
    """Locates or builds the version that a target means, and applies the trust policy to it.

    Every method raises `TrustPolicyError` for a version that the policy rejects, except `inspect`.
    """

    def __init__(
        self,
        *,
        reporter: Reporter,
        remotes: RemoteAccess,
        locator: PackageLocator,
        policy: TrustPolicy,
        metadata: MetadataResolver,
        get_local_builder: Callable[[], LocalBuilder],
    ) -> None:
        self._reporter = reporter
        self._remotes = remotes
        self._locator = locator
        self._policy = policy
        self._metadata = metadata
        self._get_local_builder = get_local_builder

    def resolve(
        self, target: Target | None, *, refresh: bool = False, runtime: RuntimeOptions = DEFAULT_RUNTIME_OPTIONS
    ) -> ResolvedPackage:
        """Return the installed version if it matches `target` and `refresh` is not set, or else the latest one.

        Nothing is built, and only metadata is downloaded.
        """
        return self.resolve_candidate(self._locator.locate(target, refresh=refresh, runtime=runtime))

    @contextmanager
    def prepare(
        self,
        target: Target | None,
        *,
        refresh: bool = False,
        runtime: RuntimeOptions = DEFAULT_RUNTIME_OPTIONS,
        signing_key_id: str | None = None,
    ) -> Iterator[ResolvedPackage]:
        """Yield what `resolve` returns, after building `target` if it is a starter.

        A built starter is staged only until the block ends, so the caller installs it in the block.
        `signing_key_id` is the `key_id` of `resolve_for_signing`.
        """
        with self._locate_or_build_starter(target, runtime, refresh=refresh) as candidate:
            yield self.resolve_for_signing(candidate, signing_key_id)

    @contextmanager
    def prepare_for_serving(
        self,
        target: Target | None,
        *,
        profile: str | None,
        refresh: bool = False,
        runtime: RuntimeOptions = DEFAULT_RUNTIME_OPTIONS,
    ) -> Iterator[ResolvedPackage]:
        """Yield what `prepare` yields, for `serve` and `restart`.

        `target` may also be a recipe, which is built. A corrupt record is replaced from the installed revision, and
        the installed version is used if `refresh` is set and the remote is unavailable.
        """
        runtime = replace(runtime, profile=None)
        profile_runtime = replace(runtime, profile=profile)
        with ExitStack() as exit_stack:
            candidate = self._get_local_builder().build_recipe(target, profile_runtime)
            if not candidate and not refresh and runtime == DEFAULT_RUNTIME_OPTIONS:
                candidate = self._recover_corrupt_record(target)
            if not candidate:
                try:
                    candidate = exit_stack.enter_context(
                        self._locate_or_build_starter(target, profile_runtime, refresh=refresh)
                    )
                except RemoteUnavailableError as outage:
                    candidate = self._find_installed(target, runtime) if refresh else None
                    if not candidate:
                        raise
                    self._reporter.warn(f"{outage.cause}; serving the installed version")
            yield self.resolve_candidate(candidate)

    def resolve_candidate(self, candidate: PackageCandidate) -> ResolvedPackage:
        """Return `candidate` as the policy allows it. Under a rule, its weights are exactly the signed files."""
        with self._reporter.scope(candidate.version.id):
            return _mark_resolved(self._policy.enforce(candidate))

    def resolve_installed(self, version: PackageVersion) -> ResolvedPackage:
        """Return a `version` that the index records, as the policy allows it now."""
        return self.resolve_candidate(PackageCandidate.from_installed(version))

    def resolve_for_signing(self, candidate: PackageCandidate, key_id: str | None) -> ResolvedPackage:
        """Return `candidate` as `resolve_candidate` does, or unsigned if it is installed and `key_id` is trusted."""
        try:
            return self.resolve_candidate(candidate)
        except TrustPolicyError:
            version = candidate.version
            # Without a rule for `version`, its base runtime was rejected, which a new signature does not change.
            can_be_signed = candidate.installed_version and self._policy.get_rules(version.id)
            if key_id and can_be_signed and self._policy.are_keys_trusted(version, [key_id]):
                return _mark_resolved(candidate)
            raise

    def resolve_archive(self, archive: ArchiveSource) -> tuple[ResolvedPackage, list[File]]:
        """Return the package in `archive`, and its files with their expected checksums. It needs no network."""
        with self._remotes.disable_network():
            package = self.resolve_candidate(PackageCandidate(get_archived_version(archive)))
        return package, list_expected_files(archive, package.version)

    def resolve_launch_metadata(self, package: ResolvedPackage) -> ResolvedPackage:
        """Return `package` with its image and the commits of its weights, which name its compile cache."""
        return self._metadata.add_launch_metadata(package)

    def inspect(self, candidate: PackageCandidate) -> PolicyReport:
        """Apply the policy to `candidate`, and report a failure instead of raising it."""
        try:
            package = self.resolve_candidate(candidate)
        except Error as error:
            return PolicyReport(candidate, error, self._policy.list_signers(candidate))
        return PolicyReport(package, None, self._policy.list_signers(package))

    @contextmanager
    def _locate_or_build_starter(
        self, target: Target | None, runtime: RuntimeOptions, *, refresh: bool
    ) -> Iterator[PackageCandidate]:
        with self._get_local_builder().build_starter(target, runtime, refresh=refresh) as starter:
            yield starter or self._locator.locate(target, refresh=refresh, runtime=runtime)

    def _find_installed(self, target: Target | None, runtime: RuntimeOptions) -> PackageCandidate | None:
        with suppress_and_log(Error):
            candidate = self._locator.locate(target, runtime=runtime)
            if candidate.installed_version:
                return candidate
        return None

    def _recover_corrupt_record(self, target: Target | None) -> PackageCandidate | None:
        recovery = self._locator.locate_replacement_record(target)
        if not recovery:
            return None
        candidate, corruption = recovery
        self._reporter.warn(f"{corruption.cause}; fetching its description again")
        return candidate


def _mark_resolved(candidate: PackageCandidate) -> ResolvedPackage:
    return ResolvedPackage(**vars(candidate))
