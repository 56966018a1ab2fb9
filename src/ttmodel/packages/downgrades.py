"""Rejects an update to an older signed version, which anyone who can push could otherwise publish again.

Signature times come from the signer's clock. A postdated one cannot order two versions, so it neither blocks an
update nor authorises one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from ttmodel.errors import TrustPolicyError, suppress_and_log
from ttmodel.manifest.reference import Reference
from ttmodel.manifest.signature import Signature
from ttmodel.manifest.version import PackageVersion
from ttmodel.store.index import PackageIndex
from ttmodel.trust.timestamps import is_postdated, parse_timestamp

_EARLIEST_INSTALL_TIME = datetime(2026, 1, 1, tzinfo=UTC)
"""A modification time before this comes from an unset clock or from a copy that resets times."""


@dataclass(frozen=True)
class SignedVersion:
    """A version, and its signatures that are valid under one rule of the policy."""

    version: PackageVersion
    signatures: Sequence[Signature]


def check_downgrade(
    index: PackageIndex, update: SignedVersion, current: SignedVersion | None, previous: SignedVersion | None
) -> None:
    """Raise `TrustPolicyError` unless `update` can be shown to succeed the installed version `current`.

    A first install is rejected only if it is postdated, which would leave later updates no time to compare with.
    """
    if current and any(map(current.version.matches_signature, update.signatures)):
        return
    candidates = _exclude_postdated(update.signatures)
    if not (current and current.signatures):
        if not candidates:
            raise _create_postdated_error(update)
        return
    current_times = {signature.key_id: signature.statement.time for signature in current.signatures}
    newer_signatures = [signature for signature in update.signatures if _is_at_or_after(signature, current_times)]
    if _exclude_postdated(newer_signatures):
        return

    install_time = _get_install_time(index, current.version)
    reliable_times = _get_reliable_times(current, install_time)
    if newer_signatures and not reliable_times:
        return  # Both versions are postdated, so the clock offset is constant and their order is valid.
    if not candidates and (newer_signatures or not reliable_times):
        raise _create_postdated_error(update)
    if reliable_times:
        is_newer = any(_is_at_or_after(signature, reliable_times) for signature in candidates)
    else:
        lower_bound = _get_lower_bound(index, current.version, install_time, previous)
        is_newer = any(signature.statement.time > lower_bound for signature in candidates)
    if not is_newer:
        raise _create_older_error(update, max(current_times.values()))


def _exclude_postdated(signatures: Sequence[Signature]) -> list[Signature]:
    return [signature for signature in signatures if not is_postdated(signature.statement.time)]


def _is_at_or_after(signature: Signature, times_by_key: dict[str, str]) -> bool:
    """Compare `signature` with the time of the same key, or with the latest time if that key has none."""
    return signature.statement.time >= times_by_key.get(signature.key_id, max(times_by_key.values()))


def _get_install_time(index: PackageIndex, version: PackageVersion) -> datetime:
    """Return when this machine first recorded the signatures of `version`. None of them was made later."""
    times = [datetime.now(UTC)]
    for path, record in index.iter_records():
        if record.id == version.id and record.signatures == version.signatures:
            with suppress_and_log(FileNotFoundError):
                times.append(datetime.fromtimestamp(path.stat().st_mtime, UTC))
    return min((time for time in times if time >= _EARLIEST_INSTALL_TIME), default=times[0])


def _get_reliable_times(installed: SignedVersion, install_time: datetime) -> dict[str, str]:
    """Return the time of each signature that is not postdated, by key id and capped at `install_time`."""
    return {
        signature.key_id: min(signature.statement.time, _format_time(install_time))
        for signature in installed.signatures
        if not is_postdated(signature.statement.time, install_time)
    }


def _get_lower_bound(
    index: PackageIndex, current: PackageVersion, install_time: datetime, previous: SignedVersion | None
) -> str:
    """Return the latest time that is known to precede the signing of `current`, or "" if none is known.

    The candidates are its build time, which is part of the signed manifest, and the signatures of its predecessor.
    """
    bounds = [""]
    with suppress_and_log(KeyError, TypeError):
        build_time = parse_timestamp(current.manifest.document["producer"]["created_at"])
        if build_time and build_time <= install_time:
            bounds.append(_format_time(build_time))
    if previous:
        previous_install_time = _get_install_time(index, previous.version)
        if previous_install_time <= install_time:  # After `rollback`, `previous` is the successor.
            bounds += _get_reliable_times(previous, previous_install_time).values()
    return max(bounds)


def _format_time(time: datetime) -> str:
    """Format `time` like `Statement.time`, so that the two can be compared as text."""
    return time.isoformat(timespec="microseconds")


def _create_older_error(update: SignedVersion, current_time: str) -> TrustPolicyError:
    version = update.version
    update_time = min(signature.statement.time for signature in update.signatures)
    return TrustPolicyError(
        f"The signature of the newest {version.id} is older than that of the installed version",
        f"The installed version stays. To take the other one, pull {Reference(version.id, version.revision)}.",
        [f"It was signed on {update_time[:19]}, and the installed version on {current_time[:19]} (UTC)."],
    )


def _create_postdated_error(update: SignedVersion) -> TrustPolicyError:
    version = update.version
    update_time = min(signature.statement.time for signature in update.signatures)
    now = _format_time(datetime.now(UTC))
    return TrustPolicyError(
        f"The signature of the newest {version.id} is dated in the future, so it may belong to an old version",
        "Nothing was installed. Check this machine's clock. If it is right, ask the publisher to sign again "
        f"with a correct clock, or pull {Reference(version.id, version.revision)}.",
        [f"It is dated {update_time[:19]}, and this machine's time is {now[:19]} (UTC)."],
    )
