"""Chooses the package version that a model of a stack runs. This fetches only metadata, and changes nothing."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

from ttmodel.errors import InvalidFileError, RemoteNotFoundError, RemoteUnavailableError, UsageError
from ttmodel.manifest.model import is_commit
from ttmodel.manifest.reference import Reference
from ttmodel.manifest.version import PackageVersion
from ttmodel.packages.candidates import PackageCandidate, ResolvedPackage
from ttmodel.packages.runtime_options import RuntimeOptions
from ttmodel.packages.targets import STARTER_IDS, NameTarget
from ttmodel.stacks.spec.lockfile import FIX, LOCK_FILE, LockEntry, is_revision
from ttmodel.stacks.spec.reader import ModelSpec
from ttmodel.stacks.stack_file import StackFile
from ttmodel.utils.formatting import format_list, shorten_digest
lazy from ttmodel.events import Reporter
lazy from ttmodel.packages.locator import PackageLocator
lazy from ttmodel.packages.lookup import PackageLookup
lazy from ttmodel.packages.resolver import Resolver
lazy from ttmodel.packages.runtime_selection import RuntimeSelector
lazy from ttmodel.remotes.access import RemoteAccess
lazy from ttmodel.storage import LocalStorage

MIN_ABBREVIATED_REVISION_LENGTH = 7


class StackVersionResolver:
    """Resolves the `package` of a stack's model against the lockfile, the installed versions and the remote."""

    def __init__(
        self,
        *,
        resolver: Resolver,
        locator: PackageLocator,
        lookup: PackageLookup,
        runtime_selector: RuntimeSelector,
        storage: LocalStorage,
        remotes: RemoteAccess,
        reporter: Reporter,
    ) -> None:
        self._resolver = resolver
        self._locator = locator
        self._lookup = lookup
        self._runtime_selector = runtime_selector
        self._storage = storage
        self._remotes = remotes
        self._reporter = reporter

    def resolve(
        self, stack_file: StackFile, model: ModelSpec, lock_entry: LockEntry | None, *, update: bool
    ) -> ResolvedPackage:
        """Return the version for `model`: that of `lock_entry`, or the newest one if `update` is set.

        The version has a `pin` only if its record already has one, because a stack pins nothing outside its lockfile.
        """
        candidate = self._locate(stack_file, model, lock_entry, update=update)
        with self._reporter.scope(candidate.version.id):
            return self._resolver.resolve_candidate(candidate)

    def _locate(
        self, stack_file: StackFile, model: ModelSpec, lock_entry: LockEntry | None, *, update: bool
    ) -> PackageCandidate:
        target = stack_file.get_target(model)
        runtime = RuntimeOptions(image=model.image, runtime=stack_file.get_runtime_target(model), profile=model.profile)
        if not isinstance(target, NameTarget):
            return self._locator.locate(target, runtime=runtime)
        runtime = replace(runtime, quantisation=target.reference.quantisation)
        if lock_entry:
            if lock_entry.id:
                target = NameTarget.from_reference(replace(target.reference, name=lock_entry.id))
            if not update:
                return self._locate_locked(target, lock_entry, runtime)
            if not (model.image or model.runtime):  # As in a pull, an update keeps a plain model's image.
                runtime = replace(runtime, digest=lock_entry.image, runtime=_get_locked_runtime(lock_entry))
        return self._locate_unlocked(target, runtime, update=update)

    def _locate_unlocked(self, target: NameTarget, runtime: RuntimeOptions, *, update: bool) -> PackageCandidate:
        reference = self._get_full_reference(target)
        installed = self._storage.index.get_if_valid(reference.name)
        if installed and _is_local_build(target.reference, installed.current):
            refresh = update and installed.current.id not in STARTER_IDS
            return self._locator.locate(target, refresh=refresh, runtime=runtime)
        if update:
            return self._locate_newest(reference, runtime, update=True)
        is_installed = installed and _matches_reference(installed.current, reference)
        if installed and is_installed and self._runtime_selector.is_satisfied(runtime, installed.current):
            return PackageCandidate.from_installed(installed.current)
        if is_revision(reference.revision):
            for version in self._iter_recorded_versions(reference, reference.revision):
                if self._runtime_selector.is_satisfied(runtime, version):
                    return PackageCandidate.from_installed(version)
        return self._locate_newest(reference, runtime, update=False)

    def _locate_locked(self, target: NameTarget, lock_entry: LockEntry, runtime: RuntimeOptions) -> PackageCandidate:
        runtime = replace(runtime, digest=lock_entry.image)
        if lock_entry.runtime and not runtime.image and isinstance(runtime.runtime, NameTarget | None):
            runtime = replace(runtime, runtime=_get_locked_runtime(lock_entry))
        for version in self._iter_recorded_versions(target.reference, lock_entry.revision):
            has_locked_image = version.manifest.image.digest == lock_entry.image
            if has_locked_image and self._runtime_selector.needs_cpu_image(runtime, version):
                runtime = replace(runtime, digest=None)
            if _matches_commits(version, lock_entry.weights) and self._runtime_selector.is_satisfied(runtime, version):
                return PackageCandidate(_fill_missing_commits(version, lock_entry.weights), version)
        return self._locate_locked_remote(self._get_full_reference(target).name, lock_entry, runtime)

    def _locate_locked_remote(
        self, package_id: str, lock_entry: LockEntry, runtime: RuntimeOptions
    ) -> PackageCandidate:
        short_revision = shorten_digest(lock_entry.revision)
        try:
            candidate = self._locator.locate_remote(package_id, lock_entry.revision, runtime)
        except RemoteNotFoundError as error:
            fix = f"{error.fix} If the locked version is gone, `tt-model up --update` takes the newest."
            evidence = [f"{LOCK_FILE} names {package_id} at {short_revision}."]
            raise RemoteNotFoundError(error.cause, fix, evidence) from None
        version = _override_branch_commits(replace(candidate.version, pin=None), lock_entry.weights)
        if not _matches_commits(version, lock_entry.weights):
            raise InvalidFileError(f"{LOCK_FILE} names other weights than {package_id} has at {short_revision}", FIX)
        return candidate.with_version(version)

    def _locate_newest(self, reference: Reference, runtime: RuntimeOptions, *, update: bool) -> PackageCandidate:
        """Return the remote's current version, or the local record of that version if there is one."""
        installed = self._storage.index.get_if_valid(reference.name)
        plain_version = installed.current if installed and installed.current.plain else None
        candidate = self._locator.locate_remote(reference.name, reference.revision, runtime, plain_version)
        version = replace(candidate.version, pin=None)
        records = self._list_equivalent_records(version)
        if records and update:
            version = _fill_missing_commits(version, self._resolve_weights_branches(version))
        commits = _get_weights_commits(version)
        for record in records:
            if _matches_commits(record, commits):
                pinned_record = _fill_missing_commits(record, commits)
                return PackageCandidate(pinned_record, record, follows_latest=candidate.follows_latest)
        return candidate.with_version(version)

    def _list_equivalent_records(self, version: PackageVersion) -> list[PackageVersion]:
        records = []
        for record in self._iter_recorded_versions(Reference(version.id), version.revision):
            if record.from_archive:  # An archive's revision is unverified, so it cannot represent the remote's.
                continue
            if not version.plain or record.content == version.content:
                records.append(record)
        return records

    def _get_full_reference(self, target: NameTarget) -> Reference:
        try:
            return self._lookup.get_reference(target)
        except UsageError as error:  # The name comes from the stack file, not from the command line.
            raise InvalidFileError(error.cause, error.fix) from None

    def _iter_recorded_versions(self, reference: Reference, revision: str | None) -> Iterator[PackageVersion]:
        """Yield the matching current and previous versions first. The other records are read only if needed."""
        index = self._storage.index
        for package_id in filter(reference.matches_id, index.list_ids()):
            installed = index.get_if_valid(package_id)
            if installed:
                yield from (version for version in installed.versions if version.revision == revision)
        records = [version for _, version in index.iter_records() if reference.matches_id(version.id)]
        for version in sorted(records, key=_get_incompleteness):
            if version.revision == revision:
                yield version

    def _resolve_weights_branches(self, version: PackageVersion) -> dict[str, str]:
        """Return the head commit of each branch of weights. A site that cannot reach the Hub keeps its weights."""
        commits = {}
        unreachable_repo_ids = []
        entries = zip(_list_weights_keys(version), version.manifest.all_weights, version.weights, strict=True)
        for key, weights_ref, pin in entries:
            if is_commit(pin.commit):
                continue
            try:
                head = self._remotes.hub.resolve(weights_ref.repo_id, weights_ref.revision, weights_ref.repo_type)
            except RemoteUnavailableError:
                unreachable_repo_ids.append(weights_ref.repo_id)
            else:
                commits[key] = head.commit
        if unreachable_repo_ids:
            repo_list = format_list(unreachable_repo_ids)
            self._reporter.warn(f"The Hub does not respond, so the weights {repo_list} are not updated")
        return commits


def create_lock_entry(version: PackageVersion) -> LockEntry | None:
    """Return the lockfile's entry for `version`. It is None for a staged directory or a local build."""
    if not version.revision or not is_revision(version.revision):
        return None
    commits = _get_weights_commits(version)
    if not version.plain:
        return LockEntry(version.revision, commits)
    if version.plain.runtime:
        return LockEntry(version.revision, commits, runtime=version.plain.runtime)
    return LockEntry(version.revision, commits, image=version.manifest.image.digest)


def _get_locked_runtime(lock_entry: LockEntry) -> NameTarget | None:
    return NameTarget.from_id(lock_entry.runtime) if lock_entry.runtime else None


def _is_local_build(reference: Reference, current: PackageVersion) -> bool:
    """A local build may be unpublished, so only its full name or a revision causes a request to the remote."""
    if current.revision or reference.revision:
        return False
    return reference.is_short_name or current.id in STARTER_IDS


def _matches_reference(current: PackageVersion, reference: Reference) -> bool:
    """A name without a revision matches any installed version, as it does for `serve`."""
    requested = reference.revision
    if requested is None or requested == (current.pin or reference.default_revision):
        return True
    return len(requested) >= MIN_ABBREVIATED_REVISION_LENGTH and (current.revision or "").startswith(requested)


def _get_incompleteness(version: PackageVersion) -> tuple[bool, int]:
    """Return a sort key that prefers a record with a resolved image and with file lists for its weights."""
    unlisted_count = sum(pin.files is None for pin in version.all_pins)
    return not version.image, unlisted_count


def _list_weights_keys(version: PackageVersion) -> list[str]:
    """Return the lockfile's key for each item of `version.weights`. A repeated repo gets a numeric suffix."""
    counts: Counter[str] = Counter()
    keys = []
    for pin in version.weights:
        name = pin.cache_directory_name
        counts[name] += 1
        keys.append(name if counts[name] == 1 else f"{name}@{counts[name]}")
    return keys


def _get_weights_commits(version: PackageVersion) -> dict[str, str]:
    pins = zip(_list_weights_keys(version), version.weights, strict=True)
    return {key: str(pin.commit) for key, pin in pins if is_commit(pin.commit)}


def _matches_commits(version: PackageVersion, commits: Mapping[str, str]) -> bool:
    """Weights whose commit is missing from `version` or from `commits` count as matching."""
    return all(commits.get(key, commit) == commit for key, commit in _get_weights_commits(version).items())


def _fill_missing_commits(version: PackageVersion, commits: Mapping[str, str]) -> PackageVersion:
    """Pin the weights of `version` that have no commit yet."""
    pins = []
    for key, pin in zip(_list_weights_keys(version), version.weights, strict=True):
        if key in commits and not is_commit(pin.commit):
            pins.append(replace(pin, commit=commits[key], files=None))
        else:
            pins.append(pin)
    if tuple(pins) == version.weights:
        return version
    return replace(version, weights=tuple(pins))


def _override_branch_commits(version: PackageVersion, commits: Mapping[str, str]) -> PackageVersion:
    """Pin each branch of weights to `commits`. A mirror records a commit too, but the lockfile takes precedence."""
    pins = []
    entries = zip(_list_weights_keys(version), version.manifest.all_weights, version.weights, strict=True)
    for key, weights_ref, pin in entries:
        if is_commit(weights_ref.revision):
            pins.append(pin)
        else:
            pins.append(replace(pin, commit=commits.get(key, pin.commit)))
    return replace(version, weights=tuple(pins))
