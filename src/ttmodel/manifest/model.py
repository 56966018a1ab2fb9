"""A schema 5.1 manifest as typed values."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from ttmodel.manifest.examples import Example
from ttmodel.manifest.file import File
from ttmodel.manifest.hardware import VENDORS
from ttmodel.manifest.kinds import KINDS
from ttmodel.manifest.kinds.commands import CATALOGUE_ENTRY_PREFIX
from ttmodel.manifest.profiles import Profile, find_profile
from ttmodel.utils.formatting import shorten_digest
from ttmodel.validation.schema import matches_definition

MANIFEST_FILE = "tt_kernel_manifest.json"
CARD_FILE = "README.md"
PACKAGE_TAG = "tt-model-container"
"""A tag in the card's front matter, which is used to search the Hub for packages."""
EVIDENCE_DIRECTORY = "evidence"
COMMIT_PATTERN = "[0-9a-f]{64}|[0-9a-f]{40}"


def is_commit(revision: str | None) -> bool:
    """Return whether `revision` is a full SHA-1 or SHA-256 commit hash."""
    return re.fullmatch(COMMIT_PATTERN, revision or "") is not None


def is_sha256_commit(revision: str | None) -> bool:
    """Return whether `revision` is a commit in Git's SHA-256 format, which format 1 of our files cannot store."""
    return re.fullmatch("[0-9a-f]{64}", revision or "") is not None


@dataclass(frozen=True)
class WeightsRef:
    """A weights repository as a manifest declares it."""

    repo_id: str
    revision: str | None = None
    repo_type: str = "model"
    allow_patterns: tuple[str, ...] | None = None
    ignore_patterns: tuple[str, ...] = ()

    def includes_path(self, path: str) -> bool:
        """Return whether the patterns select `path`. They have the same meaning as in `snapshot_download`."""
        if self.allow_patterns is not None and not _matches_file_pattern(path, self.allow_patterns):
            return False
        return not _matches_file_pattern(path, self.ignore_patterns)


def _matches_file_pattern(path: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(path, f"{pattern}*" if pattern.endswith("/") else pattern) for pattern in patterns)


@dataclass(frozen=True)
class ImageRef:
    """An image as a manifest declares it."""

    tag: str
    digest: str | None
    registry: str | None
    """`HOST/NAMESPACE/REPOSITORY`, or None for an image that is kept in the package itself."""


@dataclass(frozen=True)
class Measurement:
    """The summary of a result, with its evidence."""

    result: Mapping[str, Any]
    files: tuple[File, ...]


@dataclass(frozen=True)
class Guard:
    """Stops a user from setting a variable or flag to one of `values`, or to any value if `values` is empty."""

    env: str | None
    flag: str | None
    values: tuple[str, ...]
    reason: str
    allowed: tuple[str, ...] = ()
    """The values that the manifest lists under `except`, which the guard accepts."""

    def rejects_value(self, value: str) -> bool:
        """Return whether the guard forbids `value`. `values` and `allowed` are glob patterns."""
        if any(fnmatchcase(value, pattern) for pattern in self.allowed):
            return False
        return not self.values or any(fnmatchcase(value, pattern) for pattern in self.values)


@dataclass(frozen=True)
class PlainModelInfo:
    """The options that produced a plain model's manifest, which an update reuses.

    The field names are the keys of `extensions.plain`.
    """

    model: str
    image: str | None = None
    """The reference that the image was looked up by."""
    runtime: str | None = None
    """The package that the image and the profiles are from, with its revision if it has one."""
    quantisation: str | None = None
    remote_code: bool = False
    """Whether the repository contains Python code, which the server runs only if the user allows it."""
    shape: Mapping[str, Any] = frozendict()
    """The architecture and the sizes that `runtime` was built for."""
    explicit_image: bool | None = None
    """True if the user named the default image for the CPU, which is then kept even on a host with an accelerator."""


@dataclass(frozen=True)
class PrebuiltImageInfo:
    """The launch settings of an image from Tenstorrent's catalogue."""

    catalogue_id: str
    """The model's id in the image's catalogue. vLLM looks up the weights' configuration by this id."""
    python_env: str
    reset: str
    """The path of `tt-smi`."""
    writable: Sequence[str]


@dataclass(frozen=True)
class Extensions:
    """The contents of the manifest's `extensions` key, which has everything that schema 5.1 does not define."""

    config_digest: str | None = None
    manifest_digest: str | None = None
    unpacked_size: int | None = None
    shm_bytes: int | None = None
    offline: bool | None = None
    side_files: tuple[File, ...] = ()
    """The path of each file is its path in the container."""
    persistent: tuple[str, ...] = ()
    tensors: tuple[str, ...] = ()
    """The paths inside /cache that contain converted weights."""
    min_driver_version: str | None = None
    max_driver_version: str | None = None
    guards: tuple[Guard, ...] = ()
    measurements: tuple[Measurement, ...] = ()
    plain: PlainModelInfo | None = None
    replace_entrypoint: bool = False
    version: int = 1
    port: int | None = None
    """The port that the server listens on inside the container, whichever port the host publishes."""
    health: str | None = None
    """The path on which a 200 means that the server is ready."""
    examples: tuple[Example, ...] = ()


@dataclass(frozen=True)
class Manifest:
    """A parsed `tt_kernel_manifest.json`. `document` is the JSON that it was parsed from."""

    name: str
    arch: str
    kind: str
    repo: str | None
    """The repository in which the author intended to publish the package."""
    image: ImageRef
    weights: WeightsRef | None
    auxiliary_weights: tuple[WeightsRef, ...]
    runtime: Mapping[str, Any]
    profiles: tuple[Profile, ...]
    default_profile: Profile
    extensions: Extensions
    document: Mapping[str, Any] = field(repr=False)

    @property
    def vendor(self) -> str:
        return VENDORS[self.arch]

    @property
    def replaces_entrypoint(self) -> bool:
        return self.extensions.replace_entrypoint or KINDS[self.kind].replaces_entrypoint

    @property
    def prebuilt(self) -> PrebuiltImageInfo | None:
        if not KINDS[self.kind].is_prebuilt:
            return None
        runtime = self.runtime
        catalogue_id = runtime["entry"].removeprefix(CATALOGUE_ENTRY_PREFIX)
        return PrebuiltImageInfo(catalogue_id, runtime["python_env"], runtime["reset"], runtime["writable"])

    @property
    def served_name(self) -> str | None:
        """The model's name in the OpenAI API, unless an argument changes it."""
        if self.extensions.plain and KINDS[self.kind].is_prebuilt:
            return self.extensions.plain.model
        return self.weights.repo_id if self.weights else None

    @property
    def all_weights(self) -> tuple[WeightsRef, ...]:
        """The primary weights, if there are any, followed by the auxiliary weights."""
        if self.weights:
            return (self.weights, *self.auxiliary_weights)
        return self.auxiliary_weights

    @property
    def inferred_weights(self) -> tuple[WeightsRef, ...]:
        """The repos that are not declared, but that a profile's `env` names as `ORG/NAME@COMMIT`.

        Such a value may also mean something else, such as a repository on GitHub, so nothing may depend on them.
        """
        declared = {ref.repo_id.lower() for ref in self.all_weights}
        values = dict.fromkeys(str(value) for profile in self.profiles for value in profile.env.values())
        refs = []
        for value in values:
            repo_id, _, commit = value.partition("@")
            if is_commit(commit) and matches_definition("repo", repo_id) and repo_id.lower() not in declared:
                refs.append(WeightsRef(repo_id, commit))
        return tuple(refs)

    @property
    def evidence(self) -> tuple[File, ...]:
        return tuple(*measurement.files for measurement in self.extensions.measurements)

    @property
    def shipped_files(self) -> tuple[File, ...]:
        """The side files and the evidence, under their paths in the package."""
        return (*(File.from_digest(file.digest, file.size) for file in self.extensions.side_files), *self.evidence)

    def format_local_tag(self, digest: str) -> str:
        """Return the image's local tag. The manifest's tag is ignored, so that a package cannot retag `ubuntu`."""
        repository = re.sub(r"[._-]{2,}", "-", self.name).rstrip("._-")
        return f"tt-model/{repository}:{shorten_digest(digest)}"

    def choose_local_tag(self, digests: Sequence[str]) -> str:
        """Return the local tag of the image with the verified `digests`, of which the first is the config digest.

        The manifest's digest is used only if it is in `digests`. Otherwise it could take another image's tag.
        """
        if self.image.digest and self.image.digest in digests:
            return self.format_local_tag(self.image.digest)
        return self.format_local_tag(digests[0])

    def get_profile(self, name: str | None) -> Profile:
        """Return the profile with the name or hardware label `name`, or the default profile if `name` is None."""
        return self.default_profile if name is None else find_profile(self.profiles, name)
