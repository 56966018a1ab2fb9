"""Applies the trust policy to a version. No option bypasses it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ttmodel.errors import Error, TrustPolicyError, suppress_and_log
from ttmodel.manifest.reference import Reference, parse_reference
from ttmodel.packages.candidates import PackageCandidate, is_lone_manifest
from ttmodel.packages.targets import STARTER_IDS
from ttmodel.trust.policy import TrustRule, read_policy
from ttmodel.utils.formatting import format_list, shorten_digest
lazy from ttmodel.events import Reporter
lazy from ttmodel.manifest.pins import PinnedWeights
lazy from ttmodel.manifest.signature import Signature
lazy from ttmodel.manifest.version import PackageVersion
lazy from ttmodel.packages.downgrades import SignedVersion, check_downgrade
lazy from ttmodel.packages.metadata import MetadataResolver
lazy from ttmodel.remotes.access import RemoteAccess
lazy from ttmodel.settings import Settings
lazy from ttmodel.storage import LocalStorage
lazy from ttmodel.store.builds import was_built_locally
lazy from ttmodel.trust.timestamps import is_postdated


@dataclass(frozen=True)
class Signer:
    """The key that a signature of a version names, and whether the policy trusts it."""

    key_id: str
    trusted: bool
    key_name: str | None
    """The name that the policy has for a trusted key."""
    signed_as: str
    signed_at: str


class TrustPolicy:
    """Checks the signatures of versions against the policies of the user and of the machine."""

    def __init__(
        self,
        *,
        settings: Settings,
        reporter: Reporter,
        storage: LocalStorage,
        remotes: RemoteAccess,
        metadata: MetadataResolver,
    ) -> None:
        self._settings = settings
        self._reporter = reporter
        self._storage = storage
        self._remotes = remotes
        self._metadata = metadata

    def list_rules(self) -> list[TrustRule]:
        """Return all rules. The files are read on each call, because a stack's gateway runs for months."""
        return [*read_policy(directory) for directory in self._settings.policy_directories]

    def get_rules(self, package_id: str) -> list[TrustRule]:
        """Return the rules whose pattern matches `package_id`."""
        return [rule for rule in self.list_rules() if rule.matches(package_id)]

    def enforce(self, candidate: PackageCandidate) -> PackageCandidate:
        """Return `candidate` as the policy allows it, or raise `TrustPolicyError`.

        If a rule applies, the weights of the result are exactly the signed files.
        """
        rules = self.get_rules(candidate.version.id)
        plain = candidate.version.plain
        if rules:
            candidate = self._add_image(candidate)
        elif plain and plain.runtime:
            self._check_base_runtime(candidate.version, parse_reference(plain.runtime).name)

        version = candidate.version
        if version.policy_enforced:
            version = replace(version, policy_enforced=False)
        if not rules or self._is_local_build(version):
            return candidate.with_version(version)
        for rule in rules:
            signatures = _list_valid_signatures(rule, version)
            if not signatures:
                raise _create_policy_error(rule, version, is_installed=bool(candidate.installed_version))
            if candidate.follows_latest:
                self._check_downgrade(rule, SignedVersion(version, signatures))
            statement = signatures[0].statement
            version = replace(
                version, weights=statement.weights, inferred_listings=statement.inferred_weights, policy_enforced=True
            )
        return candidate.with_version(version)

    def is_allowed(self, version: PackageVersion) -> bool:
        """Return whether the policy allows a recorded `version`, as far as that is known without the network."""
        try:
            with self._remotes.disable_network():
                self.enforce(PackageCandidate.from_installed(version))
        except Error:
            return False
        return True

    def list_signers(self, candidate: PackageCandidate) -> list[Signer]:
        """Return the signer of each signature of `candidate`. A policy that cannot be read trusts no key."""
        signatures = list(filter(candidate.version.matches_signature, candidate.version.signatures))
        if not signatures:
            return []
        rules: list[TrustRule] = []
        try:
            rules = self.get_rules(candidate.version.id)
        except Error as error:
            self._reporter.warn(f"{error.cause}. {error.fix}")
        if rules:
            with suppress_and_log(Error):
                candidate = self._add_image(candidate)
        return [_identify_signer(signature, rules, candidate.version) for signature in signatures]

    def get_cache_signers(
        self, version: PackageVersion, signatures: Sequence[Signature], digest: str
    ) -> list[str] | None:
        """Return the ids of the trusted keys that signed the compile cache `digest`, or None if they do not suffice."""
        if not version.policy_enforced:
            return []
        cache_signatures = [
            signature
            for signature in signatures
            if digest in signature.statement.caches and signature.statement.matches_id(version.id)
        ]
        keys = [rule.find_signer(signature) for rule in self.get_rules(version.id) for signature in cache_signatures]
        key_ids = sorted({key.id for key in keys if key})
        return key_ids if self.are_keys_trusted(version, key_ids) else None

    def are_keys_trusted(self, version: PackageVersion, key_ids: Sequence[str]) -> bool:
        """Return whether signatures by `key_ids` satisfy every rule that applies to `version`."""
        return all(any(key.id in key_ids for key in rule.keys) for rule in self.get_rules(version.id))

    def _add_image(self, candidate: PackageCandidate) -> PackageCandidate:
        """Only the digests of the image itself can be compared with a signature."""
        version = candidate.version
        if version.image or version.plain or is_lone_manifest(version):
            return candidate
        may_be_allowed = version.signatures or (version.manifest_path and not candidate.installed_version)
        return self._metadata.resolve_image(candidate) if may_be_allowed else candidate

    def _is_local_build(self, version: PackageVersion) -> bool:
        if not (version.manifest_path and version.image):
            return False
        layout = self._storage.layout
        if version.id in STARTER_IDS and Path(version.manifest_path).is_relative_to(layout.builds):
            return True
        return was_built_locally(layout, version.manifest, version.image)

    def _check_downgrade(self, rule: TrustRule, update: SignedVersion) -> None:
        def get_signed_version(version: PackageVersion) -> SignedVersion:
            return SignedVersion(version, _list_valid_signatures(rule, replace(version, policy_enforced=False)))

        index = self._storage.index
        installed = index.get_if_valid(update.version.id)
        current = get_signed_version(installed.current) if installed else None
        previous = get_signed_version(installed.previous) if installed and installed.previous else None
        check_downgrade(index, update, current, previous)

    def _check_base_runtime(self, version: PackageVersion, runtime_id: str) -> None:
        """A fine-tune runs the image of the package `runtime_id`, to which a rule may apply."""
        if not self.get_rules(runtime_id):
            return
        records = [record for _, record in self._storage.index.iter_records() if record.id == runtime_id]
        for runtime in filter(None, (version.runtime_package, *records)):
            has_same_image = runtime.image and version.image and runtime.image.ids == version.image.ids
            if has_same_image and self.is_allowed(runtime):
                return
        raise TrustPolicyError(
            f"{version.id} runs the image of {runtime_id}, and no trusted signature for that image is on this machine",
            f"If that package has been signed since, run `tt-model pull {runtime_id}`. "
            "Otherwise use another --runtime.",
        )


def _list_valid_signatures(rule: TrustRule, version: PackageVersion) -> list[Signature]:
    """Return the signatures of `version` that `rule` accepts, with the latest first and postdated ones last."""
    signatures = [
        signature
        for signature in version.signatures
        if rule.find_signer(signature) and _is_signature_of(signature, version)
    ]
    return sorted(signatures, key=_get_signature_sort_key, reverse=True)


def _get_signature_sort_key(signature: Signature) -> tuple[bool, str]:
    return not is_postdated(signature.statement.time), signature.statement.time


def _is_signature_of(signature: Signature, version: PackageVersion) -> bool:
    """Once one rule has determined the files of the weights, the signatures for the other rules must list the same."""
    statement = signature.statement
    if not (version.image and version.matches_signature(signature) and statement.matches_id(version.id)):
        return False
    return not version.policy_enforced or _collect_digests(statement.weights) == _collect_digests(version.weights)


def _collect_digests(weights: Sequence[PinnedWeights]) -> set[tuple[str, str]]:
    return {(pin.to_package_file(file).path, file.strong_digest) for pin in weights for file in pin.files or ()}


def _identify_signer(signature: Signature, rules: Sequence[TrustRule], version: PackageVersion) -> Signer:
    statement = signature.statement
    for rule in rules:
        key = rule.find_signer(signature)
        if key and _is_signature_of(signature, version):
            return Signer(signature.key_id, True, key.name, statement.id, statement.time)
    return Signer(signature.key_id, False, None, statement.id, statement.time)


def _create_policy_error(rule: TrustRule, version: PackageVersion, *, is_installed: bool) -> TrustPolicyError:
    key_names = format_list(f"{key.name} ({shorten_digest(key.id)})" for key in rule.keys)
    if not rule.keys:
        requirement = "has no keys left"
    elif len(rule.keys) == 1:
        requirement = f"needs a signature by {key_names}"
    else:
        requirement = f"needs a signature by one of {key_names}"
    evidence = [f"In {rule.file}, the pattern {rule.pattern} {requirement}."]
    for signature in version.signatures:
        reason = _describe_rejection(signature, rule, version)
        evidence.append(f"The signature by {shorten_digest(signature.key_id)} {reason}.")
    cause = f"{version.id} has no trusted signature" if version.signatures else f"{version.id} is not signed"
    return TrustPolicyError(cause, _get_policy_fix(rule, version, is_installed=is_installed), evidence)


def _describe_rejection(signature: Signature, rule: TrustRule, version: PackageVersion) -> str:
    statement = signature.statement
    if all(key.id != signature.key_id for key in rule.keys):
        return "is from another key"
    if not rule.find_signer(signature):
        return "is not valid"
    if not statement.matches_id(version.id):
        return f"is for {statement.id}"
    if statement.manifest != version.manifest_file.digest:
        return "is for another manifest"
    if version.image and version.image.ids == statement.image:
        return "is for other weights"
    return "is for another image"


def _get_policy_fix(rule: TrustRule, version: PackageVersion, *, is_installed: bool) -> str:
    if version.plain and not version.signatures:
        return (
            "A plain model has no signature. On a machine without this policy, pull it, "
            "and push it to a repo of yours with --sign. Then serve that."
        )
    if is_installed and not version.manifest_path:
        latest = Reference(version.id)
        if version.pin == version.revision:  # Only the default revision removes a pin.
            latest = replace(latest, revision=latest.default_revision)
        return f"If it has been signed since, run `tt-model pull {latest}`, or `tt-model up --update` for a stack."
    return f"Ask its publisher to sign it, or trust another key: tt-model trust add KEY.pub --for '{rule.pattern}'"
