"""Stores results in a staged package: their evidence as files, and their summaries in the manifest and the card."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from ttmodel.builder.staged_results import encode_manifest, is_evidence_intact, read_staged_manifest
from ttmodel.builder.staging import Staging
from ttmodel.cards.card_results import update_results_section
from ttmodel.cards.front_matter import decode_card
from ttmodel.cards.result_tables import describe_hardware
from ttmodel.errors import Error, StorageError, suppress_and_log
from ttmodel.evaluation.measurement.checksums import with_checksums
from ttmodel.evaluation.measurement.results import (
    BENCH_FILE,
    Result,
    merge_results,
    read_result,
    render_bench_files,
    summarize_result,
)
from ttmodel.events import Reporter, ignore_event
from ttmodel.manifest.file import File
from ttmodel.manifest.measurements import get_image_ids, get_profile_results, get_result_key
from ttmodel.manifest.model import CARD_FILE, EVIDENCE_DIRECTORY, MANIFEST_FILE, Manifest
from ttmodel.manifest.reader import parse_manifest
from ttmodel.packages.candidates import PackageCandidate
from ttmodel.packages.local_package import InstallOptions
from ttmodel.remotes.directory import DirectoryDestination
from ttmodel.transfer.copy import copy_files
from ttmodel.transfer.local import LocalSource
from ttmodel.utils.filesystem import write_atomically
from ttmodel.utils.formatting import format_list
from ttmodel.utils.locking import acquire_lock
lazy from ttmodel.manifest.version import PackageVersion
lazy from ttmodel.packages.installer import Installer
lazy from ttmodel.packages.resolver import Resolver

STARTUP_DURATION_KEYS = ("cold_s", "warm_s")


class ResultRecorder:
    """Adds the results of `bench` and `qualify` to a staged package, so that `push` publishes them."""

    def __init__(self, *, resolver: Resolver, installer: Installer, reporter: Reporter) -> None:
        self._resolver = resolver
        self._installer = installer
        self._reporter = reporter

    def record_sweep(self, manifest_path: Path, version: PackageVersion, result: Result) -> None:
        """Record a sweep. Previous rows of the same launch and hardware stay, so a sweep can be run in parts."""
        directory = manifest_path.parent
        for profile_results in get_profile_results(read_staged_manifest(manifest_path)):
            previous = profile_results.bench
            if profile_results.profile != result["package"]["profile"] or not previous or previous.stale_reasons:
                continue
            if previous.result["format"] != result["format"] or not is_evidence_intact(directory, previous.measurement):
                continue
            previous_hardware = describe_hardware(previous.result["host"])
            if previous_hardware != describe_hardware(result["host"]):
                self._reporter.warn(f"This replaces the rows from {previous_hardware}")
                continue
            for file in previous.measurement.files:
                if file.path.endswith(f"/{BENCH_FILE}"):
                    result = merge_results(read_result(directory / file.path), result)
        self.record_result(manifest_path, version, result, with_checksums(render_bench_files(result)))

    def record_result(
        self, manifest_path: Path, version: PackageVersion, result: Result, files: Mapping[str, bytes]
    ) -> Path | None:
        """Record `result`, measured with `version`, and return the directory of its evidence `files`.

        It warns and returns None if the package cannot keep the result. The directory is new and the manifest changes
        last, so an interruption leaves a valid package.
        """
        rejection_reason = _get_rejection_reason(manifest_path, result["package"]["overrides"])
        if rejection_reason:
            self._reporter.warn(f"The package does not keep this result: {rejection_reason}")
            return None
        root = manifest_path.parent.resolve()
        relative_directory = _get_evidence_directory(result, files)
        contents = {f"{relative_directory}/{name}": content for name, content in files.items()}
        evidence_files = [File.from_bytes(path, content) for path, content in contents.items()]
        on_wait = partial(self._reporter.info, f"Waiting for a build of {root}")
        with acquire_lock(Staging(root).work_directory / "lock", on_wait):
            previous_manifest = read_staged_manifest(manifest_path)
            entry = _create_entry(previous_manifest, version, result, evidence_files)
            manifest_bytes = _encode_with_entry(previous_manifest, entry)
            manifest = parse_manifest(manifest_bytes, f"With this result, {manifest_path}")
            for file in evidence_files:
                _require_unlinked_path(root, file)
            source = LocalSource({MANIFEST_FILE: manifest_bytes, **contents})
            new_files = [*evidence_files, File.from_bytes(MANIFEST_FILE, manifest_bytes)]
            copy_files(dict.fromkeys(new_files, source), DirectoryDestination(root), ignore_event)
            self._update_card(root / CARD_FILE, manifest)
            _remove_replaced_evidence(root, previous_manifest, manifest)
        self._reporter.info(f"{manifest_path.parent} keeps this result; `tt-model push` publishes it")
        self._update_installed_version(manifest_path, version, manifest_bytes)
        return manifest_path.parent / relative_directory

    def _update_card(self, card_path: Path, manifest: Manifest) -> None:
        try:
            if card_path.is_file():
                card = decode_card(LocalSource({CARD_FILE: card_path}).read(CARD_FILE), str(card_path))
                write_atomically(card_path, update_results_section(card, manifest).encode())
        except Error as error:
            self._reporter.warn(f"{error.cause}, so the result is not added to it")

    def _update_installed_version(self, manifest_path: Path, version: PackageVersion, manifest_bytes: bytes) -> None:
        """Silently add the result to `version`, if it was installed from `manifest_path`."""
        updated_version = replace(version, manifest_bytes=manifest_bytes)
        if version.manifest_path != str(manifest_path) or updated_version.content != version.content:
            return
        # After a failure, the next `serve` of the directory repeats this, and reports the error.
        with suppress_and_log(Error), self._reporter.mute():
            package = self._resolver.resolve_candidate(PackageCandidate(updated_version, installed_version=version))
            self._installer.install(package, InstallOptions(weights=False))


def _get_rejection_reason(manifest_path: Path, overrides: Sequence[str]) -> str | None:
    if manifest_path.name != MANIFEST_FILE or not manifest_path.with_name("image").is_dir():
        return f"{manifest_path} is not in a staged directory"
    if overrides:
        return f"the server runs with {format_list(overrides)}, and not as its profile says"
    return None


def _get_evidence_directory(result: Result, files: Mapping[str, bytes]) -> str:
    escaped_profile = re.sub("[^A-Za-z0-9.-]", lambda match: f"_{ord(match[0]):x}", result["package"]["profile"])
    content_hash = hashlib.sha256(b"".join(files.values())).hexdigest()
    return f"{EVIDENCE_DIRECTORY}/{escaped_profile}/{result['kind']}-{content_hash[:8]}"


def _create_entry(manifest: Manifest, version: PackageVersion, result: Result, files: Sequence[File]) -> Result:
    """Return the item of `extensions.measurements` for `result`."""
    image_ids = set(get_image_ids(version.manifest))
    if version.image:
        image_ids.update(version.image.ids)
    entry = summarize_result(result) | {"image_ids": sorted(image_ids), "files": [file.to_json() for file in files]}
    entry["boot"] = _get_previous_startup_durations(manifest, result) | result.get("boot", {})
    return entry


def _encode_with_entry(manifest: Manifest, entry: Result) -> bytes:
    """Return `manifest` with `entry`, which replaces the result of the same kind and profile."""
    results = [measurement.result for measurement in manifest.extensions.measurements]
    other_results = [result for result in results if get_result_key(result) != get_result_key(entry)]
    return encode_manifest(manifest, [*other_results, entry])


def _get_previous_startup_durations(manifest: Manifest, result: Result) -> dict[str, float]:
    """Return the durations in the results of the same launch and hardware, because one run sees only one startup."""
    previous_results = []
    for profile_results in get_profile_results(manifest):
        if profile_results.profile != result["package"]["profile"]:
            continue
        for evaluated in (profile_results.qualify, profile_results.bench):
            if evaluated and not evaluated.stale_reasons:
                previous_results.append(evaluated.result)
    durations: dict[str, float] = {}
    for previous in sorted(previous_results, key=lambda previous: previous["measured_at"]):
        if describe_hardware(previous["host"]) == describe_hardware(result["host"]):
            metrics = previous.get("boot", {})
            durations |= {key: seconds for key, seconds in metrics.items() if key in STARTUP_DURATION_KEYS}
    return durations


def _remove_replaced_evidence(root: Path, previous_manifest: Manifest, manifest: Manifest) -> None:
    for file in set(previous_manifest.evidence) - set(manifest.evidence):
        with suppress_and_log(OSError, Error):
            path = _require_unlinked_path(root, file)
            path.unlink()
            path.parent.rmdir()


def _require_unlinked_path(root: Path, file: File) -> Path:
    """Return the path of `file` in `root`. It raises if a symbolic link could lead out of `root`."""
    path = root / file.path
    if path.parent.resolve() != path.parent:
        raise StorageError(
            f"{path.parent} is behind a link",
            f"Make {root / EVIDENCE_DIRECTORY} and everything in it real directories.",
        )
    return path
