"""Lists the differences between two versions of a package that affect its server."""

import re
import shlex
from collections.abc import Iterator, Mapping

from ttmodel.launch.model_files import HF_HOME
from ttmodel.launch.overrides import Overrides, iter_flags
from ttmodel.launch.workload import make_workload
from ttmodel.manifest.file import compute_digest
from ttmodel.manifest.model import WeightsRef
from ttmodel.manifest.version import PackageVersion
from ttmodel.utils.formatting import format_list, shorten_digest

_EMPTY_CODE_DIGEST = compute_digest(b"").removeprefix("sha256:")
_SNAPSHOT_PATTERN = re.compile(f"^{HF_HOME}/hub/[^/]+/snapshots/[^/]+/?")
"""Matches the prefix of a weights path. It contains the commit, whose change is listed only once, with the weights."""


def list_changes(old: PackageVersion, new: PackageVersion) -> list[str]:
    """Return one line for each difference between `old` and `new` that affects the server."""
    return [
        *_iter_differences(_describe_components(old), _describe_components(new)),
        *_iter_pattern_changes(old, new),
        *_iter_profile_changes(old, new),
        *_iter_dependency_changes(old, new),
        *_iter_code_changes(old, new),
    ]


def _iter_profile_changes(old: PackageVersion, new: PackageVersion) -> Iterator[str]:
    """Yield the changes of profiles. A change names its profiles, unless all profiles of both versions have it."""
    old_settings = _describe_profiles(old)
    new_settings = _describe_profiles(new)
    yield from (f"profile {name}: removed" for name in old_settings if name not in new_settings)
    yield from (f"profile {name}: added" for name in new_settings if name not in old_settings)
    common_names = [name for name in new_settings if name in old_settings]
    profiles_by_change: dict[str, list[str]] = {}
    for name in common_names:
        for change in _iter_differences(old_settings[name], new_settings[name]):
            profiles_by_change.setdefault(change, []).append(name)
    for change, names in profiles_by_change.items():
        yield change if names == common_names else f"{change} ({format_list(names)})"


def _describe_components(version: PackageVersion) -> dict[str, str]:
    extensions = version.manifest.extensions
    components = {
        "image": shorten_digest(version.image_digest),
        "kind": version.manifest.kind,
        "default profile": version.manifest.default_profile.name,
    }
    if extensions.port:
        components["port"] = str(extensions.port)
    if extensions.health:
        components["health path"] = extensions.health
    for pin in version.weights:
        components[f"weights {pin.repo_id}"] = shorten_digest(pin.commit or "unpinned")
    for file in extensions.side_files:
        components[f"side file {file.path}"] = shorten_digest(file.digest)
    return components


def _iter_pattern_changes(old: PackageVersion, new: PackageVersion) -> Iterator[str]:
    def describe_patterns(ref: WeightsRef) -> dict[str, str]:
        allowed = "all files" if ref.allow_patterns is None else format_list(sorted(ref.allow_patterns))
        descriptions = {"allow_patterns": allowed, "ignore_patterns": format_list(sorted(ref.ignore_patterns))}
        return {f"weights {ref.repo_id} {key}": value for key, value in descriptions.items() if value}

    old_refs = {ref.repo_id: ref for ref in old.manifest.all_weights}
    for ref in new.manifest.all_weights:
        if ref.repo_id in old_refs:
            yield from _iter_differences(describe_patterns(old_refs[ref.repo_id]), describe_patterns(ref))


def _iter_dependency_changes(old: PackageVersion, new: PackageVersion) -> Iterator[str]:
    """Yield the changes between the dependency locks or, if one is missing, between the manifests' requirements."""
    old_lock = old.source_digests.dependencies if old.source_digests else None
    new_lock = new.source_digests.dependencies if new.source_digests else None
    if old_lock is not None and new_lock is not None:
        yield from (f"dependency {change}" for change in sorted(_iter_differences(old_lock, new_lock)))
        return
    old_requirements = _get_requirements(old)
    new_requirements = _get_requirements(new)
    yield from (f"dependency {name}: removed" for name in old_requirements if name not in new_requirements)
    yield from (f"dependency {name}: added" for name in new_requirements if name not in old_requirements)


def _get_requirements(version: PackageVersion) -> list[str]:
    packages = version.manifest.runtime.get("packages")
    return list(map(str, packages)) if isinstance(packages, list) else []


def _iter_code_changes(old: PackageVersion, new: PackageVersion) -> Iterator[str]:
    """Yield the changed code files or, if a version has no file list, the change of the digest of all the code."""
    old_files = _get_code_checksums(old)
    new_files = _get_code_checksums(new)
    if old_files is None or new_files is None:
        old_digest = _get_code_digest(old)
        new_digest = _get_code_digest(new)
        if old_digest and new_digest and old_digest != new_digest:
            yield f"code: {shorten_digest(old_digest)} -> {shorten_digest(new_digest)}"
        return
    for path in sorted({*old_files, *new_files}):
        if path not in old_files:
            yield f"code {path}: added"
        elif path not in new_files:
            yield f"code {path}: removed"
        elif set(old_files[path]).isdisjoint(new_files[path]):
            yield f"code {path}: changed"


def _get_code_checksums(version: PackageVersion) -> Mapping[str, tuple[str, ...]] | None:
    if version.source_digests and version.source_digests.code:
        return version.source_digests.code
    return {} if _get_code_digest(version) == _EMPTY_CODE_DIGEST else None


def _get_code_digest(version: PackageVersion) -> str:
    built = version.manifest.document["container"].get("built") or {}
    return str(built.get("code_sha256") or "")


def _describe_profiles(version: PackageVersion) -> dict[str, dict[str, str]]:
    settings_by_profile = {}
    for profile in version.manifest.profiles:
        workload = make_workload("", version.manifest, profile, version.weights, Overrides())
        settings = {"hardware": str(profile.hardware)}
        for flag, value in iter_flags(workload.get_server_command(0)):
            if flag != "--revision":
                settings[f"flag {flag}"] = _format_setting(value)
        for name, value in workload.env.items():
            settings[f"env {name}"] = _format_setting(value)
        settings_by_profile[profile.name] = settings
    return settings_by_profile


def _format_setting(value: str) -> str:
    if not value:
        return "set"
    return shlex.quote(_SNAPSHOT_PATTERN.sub("", value) or ".")


def _iter_differences(old: Mapping[str, str], new: Mapping[str, str]) -> Iterator[str]:
    for key in {**old, **new}:
        if old.get(key) != new.get(key):
            yield f"{key}: {old.get(key, 'none')} -> {new.get(key, 'none')}"
