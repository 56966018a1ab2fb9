"""The results in a staged package, and how they are copied to its next build."""

import json
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ttmodel.errors import Error
from ttmodel.manifest.measurements import get_profile_results, get_result_key, with_measurements
from ttmodel.manifest.model import EVIDENCE_DIRECTORY, MANIFEST_FILE, Manifest, Measurement
from ttmodel.manifest.reader import parse_manifest
from ttmodel.remotes.directory import create_directory_source
from ttmodel.transfer.checksums import matches_file
from ttmodel.utils.formatting import format_list
lazy from ttmodel.builder.staging import Staging
lazy from ttmodel.events import Reporter


def copy_previous_results(staging: Staging, manifest_bytes: bytes, reporter: Reporter) -> bytes:
    """Copy the evidence of the build that is being replaced, and return `manifest_bytes` with its results.

    Stale results are kept with a warning. Whether a result is stale is never stored.
    """
    manifest = parse_manifest(manifest_bytes, "The built manifest")
    if not (staging.target / EVIDENCE_DIRECTORY).is_dir():
        return manifest_bytes
    shutil.copytree(staging.target / EVIDENCE_DIRECTORY, staging.output_directory / EVIDENCE_DIRECTORY, symlinks=True)
    try:
        measurements = read_staged_manifest(staging.target / MANIFEST_FILE).extensions.measurements
    except Error:
        measurements = ()
    profile_names = {profile.name for profile in manifest.profiles}
    results = []
    for measurement in measurements:
        result_key = get_result_key(measurement.result)
        if not is_evidence_intact(staging.output_directory, measurement):
            reporter.warn(f"A result of {measurement.result['kind']} is dropped, because its evidence is corrupt")
        elif not result_key or result_key[1] in profile_names:
            results.append(measurement.result)
    updated_bytes = encode_manifest(manifest, results)
    _warn_of_stale_results(parse_manifest(updated_bytes, "The built manifest"), reporter)
    return updated_bytes


def read_staged_manifest(manifest_path: Path) -> Manifest:
    """Read and validate the manifest at `manifest_path`."""
    return parse_manifest(create_directory_source(manifest_path).read(MANIFEST_FILE), str(manifest_path))


def encode_manifest(manifest: Manifest, results: Iterable[Mapping[str, Any]]) -> bytes:
    """Return the JSON of `manifest`, with `results` in place of its measurements."""
    text = json.dumps(with_measurements(manifest, results), indent=2, ensure_ascii=False)
    return f"{text}\n".encode(errors="replace")


def is_evidence_intact(root: Path, measurement: Measurement) -> bool:
    """Return whether each file of `measurement` is under `root` and matches its checksum."""
    return all(matches_file(root / file.path, file) for file in measurement.files)


def _warn_of_stale_results(manifest: Manifest, reporter: Reporter) -> None:
    for results in get_profile_results(manifest):
        for kind, result in (("qualification", results.qualify), ("sweep", results.bench)):
            if result and result.stale_reasons:
                reasons = format_list(result.stale_reasons)
                reporter.warn(f"The {kind} of the profile {results.profile} is stale: {reasons}")
