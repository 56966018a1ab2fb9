"""Signs a version that is about to be pushed or saved."""

from collections.abc import Iterable
from dataclasses import replace
from datetime import UTC, datetime

from ttmodel.errors import RemoteUnavailableError
from ttmodel.manifest.signature import Signature, Statement
lazy from ttmodel.events import Reporter
lazy from ttmodel.manifest.version import PackageVersion
lazy from ttmodel.packages.weights_checksums import WeightsHasher
lazy from ttmodel.packages.weights_metadata import WeightsResolver
lazy from ttmodel.trust.keys import PrivateKey


def get_key_id(signing_key: PrivateKey | None) -> str | None:
    """Return the id of `signing_key`, or None without a key."""
    return signing_key.public.id if signing_key else None


def sign_version(
    signing_key: PrivateKey,
    version: PackageVersion,
    package_id: str,
    cache_digests: Iterable[str],
    previous_signatures: Iterable[Signature],
) -> Signature:
    """Sign `version` as `package_id`. It must come from `ChecksumResolver.add_weights_checksums`.

    The caches that `signing_key` signed in `previous_signatures` stay signed.
    """
    image = version.require_image()
    signed_digests: list[str] = []
    for signature in previous_signatures:
        if signing_key.public.has_signed(signature):
            signed_digests.extend(signature.statement.caches)
    signed_digests.extend(cache_digests)
    statement = Statement(
        id=package_id,
        time=datetime.now(UTC).isoformat(timespec="microseconds"),
        manifest=version.manifest_file.digest,
        image=image.ids,
        weights=version.weights,
        inferred_weights=version.inferred_listings,
        caches=tuple(dict.fromkeys(signed_digests)),
    )
    files = (version.manifest_file, image.config, *version.manifest.shipped_files, *version.weights_files)
    return signing_key.sign(statement.to_payload(files))


class ChecksumResolver:
    """Completes the checksums of a version's weights, which a signature and a registry both require."""

    def __init__(self, *, weights_resolver: WeightsResolver, weights_hasher: WeightsHasher, reporter: Reporter) -> None:
        self._weights_resolver = weights_resolver
        self._weights_hasher = weights_hasher
        self._reporter = reporter

    def add_weights_checksums(self, version: PackageVersion) -> PackageVersion:
        """Return `version` with a sha256 for every weights file. Files for which the Hub lists none are read."""
        version, errors = self._weights_resolver.pin_weights(version)
        if errors:
            raise errors[0]
        for pin in version.weights:
            if pin.files is None:
                raise RemoteUnavailableError(
                    f"The files of the weights {pin.repo_id} are unknown", "Try again when the Hub can be reached."
                )
        version, errors_by_pin = self._weights_resolver.list_inferred_weights(version)
        for pin, error in errors_by_pin.items():
            self._reporter.warn(f"The weights {pin.repo_id} that `env` names are left out: {error.cause}")
        weights = tuple(self._weights_hasher.add_sha256(version, pin) for pin in version.weights)
        inferred_listings = tuple(self._weights_hasher.add_sha256(version, pin) for pin in version.inferred_listings)
        return replace(version, weights=weights, inferred_listings=inferred_listings)
