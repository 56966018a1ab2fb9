"""Results that several commands print."""

import re
import sys
from collections.abc import Collection, Iterable, Sequence
from itertools import groupby
from typing import Any

from ttmodel.cli import output
from ttmodel.utils.formatting import format_count, format_list, format_size, shorten_digest
lazy from ttmodel.manifest.model import Manifest
lazy from ttmodel.manifest.reference import Reference
lazy from ttmodel.packages.policy import Signer
lazy from ttmodel.packages.removal_plan import FreedSpace
lazy from ttmodel.packages.results import PullResult
lazy from ttmodel.packages.updates import BatchResult

FREED_KINDS = ("images", "blobs", "caches", "weights")
TRUNCATED_CHANGE_KINDS = {"code": "code files", "dependency": "dependencies"}
"""The first word of the changes that can be numerous, and the plural that counts them."""
MAX_LISTED_CHANGES = 10


def format_revision_suffix(revision: str | None) -> str:
    """Return ` at REVISION`, or an empty string for a local build."""
    return f" at {shorten_digest(revision)}" if revision else ""


def format_changes(changes: Sequence[str]) -> list[str]:
    """Return `changes` as indented lines. Long runs of code files or dependencies are truncated; the JSON has all."""
    lines = []
    for kind, group in groupby(changes, key=lambda change: change.partition(" ")[0]):
        kind_changes = list(group)
        omitted_count = len(kind_changes) - MAX_LISTED_CHANGES
        if kind in TRUNCATED_CHANGE_KINDS and omitted_count > 1:
            kind_changes[MAX_LISTED_CHANGES:] = [f"and {omitted_count} more {TRUNCATED_CHANGE_KINDS[kind]}"]
        lines += [f"  {change}" for change in kind_changes]
    return lines


def print_batch_summary(batch: BatchResult[Any]) -> None:
    """End the report of `outdated` or `pull --all` with the packages that have no update."""
    for package_id, reason in batch.skip_reasons.items():
        output.print_lines(f"Left out {package_id}, because {reason}.")
    up_to_date_count = len(batch.up_to_date_ids)
    if up_to_date_count:
        verb = "is" if up_to_date_count == 1 else "are"
        output.print_lines(f"{format_count(up_to_date_count, 'package')} {verb} up to date.")
    elif not (batch.results or batch.skip_reasons or batch.errors):
        output.print_lines("No packages are installed.")


def print_pull_result(verb: str, result: PullResult) -> None:
    """Print the version that is now current, its changes, and the command that serves it."""
    headline = f"{verb} {result.id}{format_revision_suffix(result.revision)}"
    if result.release_tag is not None:
        headline += f" (release {result.release_tag})"
    if result.pin:
        pin_suffix = _format_reference_suffix(result.id, result.pin)
        default_suffix = _format_reference_suffix(result.id, Reference(result.id).default_revision)
        headline += f", pinned to {pin_suffix} until you pull {default_suffix}"
    output.print_lines(headline, *format_changes(result.changes))
    remark = " (this downloads the weights first)" if result.weights in ("absent", "partial") else ""
    output.print_lines(f"Serve it{remark}: tt-model serve {result.id}")


def print_profiles(manifest: Manifest, runnable_profiles: Collection[str]) -> None:
    """Print the table of profiles. `runnable_profiles` names those that fit this host."""
    rows: list[Sequence[object]] = [("PROFILE", "HARDWARE", "CONTEXT", "SEQUENCES", "FITS", "DESCRIPTION")]
    for profile in manifest.profiles:
        name = f"{profile.name} (default)" if profile == manifest.default_profile else profile.name
        fits = "yes" if profile.name in runnable_profiles else "no"
        description = profile.description or ""
        rows.append((name, profile.hardware, profile.max_model_len, profile.max_num_seqs, fits, description))
    output.print_table(rows)


def format_signers(signers: Iterable[Signer]) -> list[str]:
    """Return one line for each signature. Only a trusted one has been verified, and any other is a claim."""
    lines = []
    for signer in signers:
        key_id = shorten_digest(signer.key_id)
        if signer.trusted:
            lines.append(f"Signed by the trusted key {signer.key_name} ({key_id}) on {signer.signed_at[:10]}.")
        else:
            lines.append(f"It has a signature for {signer.signed_as} by the key {key_id}, which is not trusted here.")
    return lines


def print_identities(rows: Iterable[Sequence[str]]) -> None:
    """Print what a result was measured on. On a terminal, digests and commits are shortened to 12 digits."""
    if sys.stdout.isatty():
        rows = [(name, re.sub(r"([:@][0-9a-f]{12})[0-9a-f]{28,}$", r"\1", value)) for name, value in rows]
    output.print_pairs(rows)


def count_bytes_by_kind(freed_space: FreedSpace) -> dict[str, int]:
    """Return the freed bytes of each of `FREED_KINDS`."""
    byte_counts = dict.fromkeys(FREED_KINDS, 0)
    for item, byte_count in freed_space.items():
        byte_counts[item.kind] += byte_count
    return byte_counts


def format_freed_space(freed_space: FreedSpace, verb: str = "Freed") -> str:
    """Return the total of `freed_space`, followed by the size of each kind."""
    text = f"{verb} {format_size(freed_space.total())}"
    sizes = [f"{kind} {format_size(size)}" for kind, size in count_bytes_by_kind(freed_space).items() if size]
    if sizes:
        text += f" ({format_list(sizes)})"
    return text


def _format_reference_suffix(package_id: str, revision: str | None) -> str:
    """Return `@REVISION` or `:TAG`, as a reference to `package_id` spells it."""
    return str(Reference(package_id, revision)).removeprefix(package_id)
