"""Pushes a package, or only its image, to an OCI registry."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile

from ttmodel.errors import Error, RemoteNotFoundError, read_if_valid, suppress_and_log
from ttmodel.events import Reporter, ignore_event
from ttmodel.manifest.file import File
from ttmodel.manifest.mirror import PINS_FILE
from ttmodel.manifest.model import MANIFEST_FILE
from ttmodel.manifest.release import Release, get_tag_sort_key
from ttmodel.oci.artifact import UnknownDescriptors, get_title
from ttmodel.packages.candidates import add_packed_weights
from ttmodel.packages.timeouts import call_with_timeout
from ttmodel.publishing.attachments import warn_of_dropped_signatures
from ttmodel.publishing.package_files import add_release, prepare_registry_files
from ttmodel.publishing.payload import PushPayload, PushResult, upload_files
from ttmodel.publishing.registry_tags import TagWriter
from ttmodel.remotes.registry import RegistryDestination, RegistrySource
from ttmodel.remotes.release import read_release
from ttmodel.remotes.repository import Repository, WriteRejectedError
from ttmodel.transfer.protocols import Source
from ttmodel.trust.timestamps import is_postdated
from ttmodel.utils.formatting import format_list, shorten_digest
lazy from ttmodel.manifest.pins import PinnedWeights
lazy from ttmodel.manifest.reference import Reference
lazy from ttmodel.manifest.version import PackageVersion
lazy from ttmodel.packages.metadata import MetadataResolver
lazy from ttmodel.packages.sources import SourceFactory
lazy from ttmodel.remotes.access import RemoteAccess
lazy from ttmodel.transfer.local import LocalSource

GATING_TIMEOUT_SECONDS = 5
MAX_REPORTED_ATTACHMENTS = 5


@dataclass(frozen=True)
class _PushPlan:
    """What a push writes, given the package that its tag names at the start."""

    content_files: dict[File, Source]
    """The files other than attachments and weights."""
    release: Release | None
    published_release: Release | None
    is_published: bool
    """Whether the tag already names this version."""


class RegistryPublisher:
    """Uploads packages and images to OCI registries."""

    def __init__(
        self,
        *,
        remotes: RemoteAccess,
        metadata_resolver: MetadataResolver,
        source_factory: SourceFactory,
        reporter: Reporter,
    ) -> None:
        self._remotes = remotes
        self._metadata_resolver = metadata_resolver
        self._source_factory = source_factory
        self._reporter = reporter

    def push(self, payload: PushPayload, destination: Reference) -> PushResult:
        """Upload `payload` and write its tags, keeping the attachments of overlapping pushes of the same version."""
        version = payload.version
        release_tag = payload.release_options.tag
        repository = Repository(self._remotes.http, destination.repository, writing=True)
        version.require_image()
        tag_writer = TagWriter(repository, self._reporter)
        tag = release_tag or destination.revision or destination.default_revision
        current = tag_writer.get_initial_source(tag)
        with TemporaryFile() as code_archive:  # It has no name, so a killed push leaves no file.
            plan = self._plan_push(payload, destination.name, current, Path(f"/proc/self/fd/{code_archive.fileno()}"))
            if current and not plan.is_published:
                if release_tag:
                    payload.release_options.check_can_move_tag(destination.name, current.digest)
                elif tag in (version.pin, destination.default_revision):
                    payload.check_can_replace(destination.name)
            optional_tags = _select_optional_tags(payload, plan, current, tag_writer, destination.default_revision)
            if payload.attachments.options.with_weights:
                for pin in (*version.weights, *version.inferred_listings):
                    self._warn_if_gated(pin)
            uploader = _PackageUploader(
                payload,
                plan.content_files,
                repository=repository,
                package_id=destination.name,
                source_factory=self._source_factory,
                reporter=self._reporter,
            )
            package = tag_writer.write_tags([tag, destination.revision or tag], optional_tags, uploader.upload_package)
        try:
            package.set_weights_tags(tag)
        except WriteRejectedError as error:
            self._reporter.warn(f"The tag {tag}-weights was not written: {error.cause}")
        self._warn_of_dropped_attachments(package, tag_writer.replaced_packages)
        return PushResult(
            target=f"{destination.name}:{tag}",
            revision=package.digest,
            bytes_sent=uploader.bytes_sent,
            private=None,
            listed=False,
            tag=release_tag,
        )

    def push_image(self, version: PackageVersion, source: LocalSource) -> None:
        """Upload the image to the registry that the manifest names, if it names one."""
        name = version.image_registry
        if not name:
            return
        image = version.require_image()
        repository = Repository(self._remotes.http, name, writing=True)
        destination = RegistryDestination(repository, shorten_digest(image.manifest.digest), image)
        files = dict.fromkeys(image.blobs, source)
        upload_files(files, destination, self._reporter, label=f"Push the image to {name}", step_key="image")
        if version.manifest.image.digest != image.manifest.digest:
            self._reporter.warn(
                f"tt-model-manager cannot find this image in {name}. Run `tt-model package` again to fix that"
            )

    def _plan_push(
        self, payload: PushPayload, package_id: str, current: RegistrySource | None, code_archive_path: Path
    ) -> _PushPlan:
        version = payload.version
        image = version.require_image()
        published_release = None
        if current:
            published_release = _read_release(current, version.manifest_bytes)
        release = payload.release_options.select_release(version, published_release)
        source = add_release(payload.source, payload.card, release)
        has_same_notes = payload.release_options.notes is None or release is published_release
        if (
            current
            and has_same_notes
            and current.is_package
            and payload.is_attach_only(package_id, current, self._metadata_resolver)
        ):
            files: dict[File, Source] = dict.fromkeys(image.blobs, source)
            files |= _update_content_files(current, payload.create_pins_update(current))
            return _PushPlan(files, release, published_release, is_published=True)
        files = {**prepare_registry_files(version, source, code_archive_path)}
        is_published = current is not None and current.is_package and current.matches_package(image, files)
        return _PushPlan(files, release, published_release, is_published)

    def _warn_if_gated(self, pin: PinnedWeights) -> None:
        try:
            commit = call_with_timeout(
                self._remotes,
                "The Hub",
                lambda remotes: remotes.hub.resolve(pin.repo_id, pin.commit, pin.repo_type),
                GATING_TIMEOUT_SECONDS,
            )
        except Error:
            self._reporter.info(f"The Hub does not say whether {pin.repo_id} is gated. Check its licence yourself")
            return
        if commit.gated or commit.private:
            restriction = "gated" if commit.gated else "private"
            self._reporter.warn(
                f"{pin.repo_id} is {restriction} on the Hub. "
                "Everyone who can read the registry will get these weights, so check their licence"
            )

    def _warn_of_dropped_attachments(
        self, package: RegistrySource, replaced_packages: Sequence[RegistrySource]
    ) -> None:
        """Name the attachments of `replaced_packages` that `package` lacks, because they belong to another version."""
        other_packages = [other for other in replaced_packages if other.digest != package.digest]
        if not other_packages:
            return
        warn_of_dropped_signatures(self._reporter, other_packages, package.files)
        if any(other.readable_weights for other in other_packages) and not package.readable_weights:
            self._reporter.warn(
                "The version that this push replaces holds its weights, and this one will need the Hub for them. "
                "Push again with --with-weights to add them"
            )
        for other in other_packages:
            descriptors = other.unknown_descriptors
            if package.unknown_descriptors.includes(descriptors) or other.is_same_version(package):
                continue
            names = [
                get_title(descriptor) or shorten_digest(str(descriptor["digest"]))
                for descriptor in (*descriptors.layers, *descriptors.entries)
            ]
            self._reporter.warn(
                f"The replaced version {shorten_digest(other.digest)} has attachments of an unknown kind, "
                f"which stay with it: {format_list(names[:MAX_REPORTED_ATTACHMENTS])}"
            )


class _PackageUploader:
    """Uploads one package by digest. An overlapping push makes it upload again, with further attachments."""

    def __init__(
        self,
        payload: PushPayload,
        content_files: dict[File, Source],
        *,
        repository: Repository,
        package_id: str,
        source_factory: SourceFactory,
        reporter: Reporter,
    ) -> None:
        self._payload = payload
        self._content_files = content_files
        self._repository = repository
        self._package_id = package_id
        self._source_factory = source_factory
        self._reporter = reporter
        self.bytes_sent = 0

    def upload_package(self, replaced_packages: Sequence[RegistrySource]) -> RegistrySource:
        """Upload the version with its attachments, and with those of `replaced_packages` that match it."""
        version = self._payload.version
        image = version.require_image()
        weights, weights_files = self._select_weights(replaced_packages)
        attachment_files = self._payload.attachments.merge(self._package_id, replaced_packages)
        files = self._content_files | attachment_files | weights_files
        unknown_descriptors = UnknownDescriptors()
        for package in replaced_packages:
            if _has_manifest(package, version) and package.has_image(image):
                unknown_descriptors = unknown_descriptors.merge(package.unknown_descriptors)
            # The attachments of an overlapping push are valid only for the commits of the weights that it pinned.
            if package.matches_package(image, self._content_files) and all(file.path != PINS_FILE for file in files):
                files |= {file: package for file in package.content_files if file.path == PINS_FILE}
        destination = RegistryDestination(self._repository, None, image, weights, unknown_descriptors)
        upload = upload_files(files, destination, self._reporter, label=f"Push to {self._package_id}")
        self.bytes_sent += upload.bytes_sent
        return RegistrySource(self._repository, upload.revision)

    def _select_weights(
        self, replaced_packages: Sequence[RegistrySource]
    ) -> tuple[list[PinnedWeights], dict[File, Source]]:
        """Return the weights that the package will contain, and the files to send. A version keeps its weights."""
        version = self._payload.version
        if self._payload.attachments.options.with_weights:
            files = {
                file: self._source_factory.create_weights_source(version, pin, entry)
                for file, (pin, entry) in version.weights_files.items()
            }
            return [*version.weights, *version.inferred_listings], files
        for package in reversed(replaced_packages):
            weights = package.readable_weights
            are_all_usable = len(add_packed_weights(version, weights).packed_weights) == len(weights)
            if weights and are_all_usable and _has_manifest(package, version):
                return weights, {}
        return [], {}


def _select_optional_tags(
    payload: PushPayload, plan: _PushPlan, current: RegistrySource | None, tag_writer: TagWriter, latest_tag: str
) -> list[str]:
    """Return the other tags that follow the push: `latest_tag` for a release, and those of the same version."""
    tags = []
    if payload.release_options.tag:
        is_superseded = plan.is_published and _is_superseded(payload.version, plan.release, tag_writer, latest_tag)
        if not is_superseded:
            tags.append(latest_tag)
    if current and plan.is_published and payload.is_attaching:
        candidate_tags = [latest_tag]
        if plan.published_release:
            candidate_tags.append(plan.published_release.tag)
        for tag in candidate_tags:
            package = tag_writer.get_initial_source(tag)
            if package and package.is_same_version(current):
                tags.append(tag)
    return tags


def _is_superseded(version: PackageVersion, release: Release | None, tag_writer: TagWriter, latest_tag: str) -> bool:
    """Return whether `latest_tag` names a later version, so that repeating the push of `release` must not move it.

    A date in the future gives no order. A record then shows that the first push finished; otherwise the tags decide.
    """
    latest = tag_writer.get_initial_source(latest_tag)
    if not (latest and release):
        return False
    was_finished = tag_writer.has_record(release.tag)
    latest_release = _read_release(latest)
    if latest_release:
        if is_postdated(latest_release.date) or is_postdated(release.date):
            return was_finished or get_tag_sort_key(latest_release.tag) > get_tag_sort_key(release.tag)
        return latest_release.date > release.date
    with suppress_and_log(RemoteNotFoundError, ValueError, LookupError, TypeError):
        # `latest` was pushed without a tag, so only its build has a date.
        latest_build_time = json.loads(latest.read(MANIFEST_FILE))["producer"]["created_at"]
        build_time = version.manifest.document["producer"]["created_at"]
        if is_postdated(latest_build_time) or is_postdated(build_time):
            return was_finished
        return bool(latest_build_time > build_time)
    return False


def _read_release(package: RegistrySource, manifest_bytes: bytes | None = None) -> Release | None:
    return read_if_valid(partial(read_release, package, "the registry", ignore_event, manifest_bytes))


def _update_content_files(package: RegistrySource, new_files: dict[File, Source]) -> dict[File, Source]:
    """Return the files of `package` other than its image and attachments, with `new_files` replacing their paths."""
    new_paths = {file.path for file in new_files}
    retained_files: dict[File, Source] = {file: package for file in package.content_files if file.path not in new_paths}
    return retained_files | new_files


def _has_manifest(package: RegistrySource, version: PackageVersion) -> bool:
    return any(file.digest == version.manifest_file.digest for file in package.files.values())
