"""Publishes a staged or an installed package, on the Hub or in an OCI registry."""

from pathlib import Path

from ttmodel.cards.card import render_card
from ttmodel.cards.card_results import update_results_section
from ttmodel.cards.front_matter import decode_card, is_listed, retarget_commands
from ttmodel.errors import NotInstalledError, UsageError, suppress_and_log
from ttmodel.manifest.mirror import PINS_FILE, MirrorPins
from ttmodel.manifest.model import CARD_FILE, MANIFEST_FILE, Manifest
from ttmodel.manifest.reference import Reference, parse_reference
from ttmodel.packages.targets import NameTarget, StagedTarget, Target, require_package_target
from ttmodel.publishing.package_files import add_file
from ttmodel.publishing.package_readers import InstalledPackageReader, StagedPackageReader, has_pinned_weights
from ttmodel.publishing.payload import PushPayload, PushResult
lazy from ttmodel.builder.recipe.reader import RECIPE_FILE
lazy from ttmodel.builder.staging_records import StagingRecords
lazy from ttmodel.events import Reporter
lazy from ttmodel.manifest.version import PackageVersion
lazy from ttmodel.publishing.attachment_collector import AttachmentCollector
lazy from ttmodel.publishing.hub import HubPublisher
lazy from ttmodel.publishing.options import AttachmentOptions, PushOptions
lazy from ttmodel.publishing.registry import RegistryPublisher
lazy from ttmodel.publishing.signing import ChecksumResolver
lazy from ttmodel.transfer.local import LocalSource


class PushPreparer:
    """Selects the package that a push sends, and lists its files."""

    def __init__(
        self,
        *,
        staged_reader: StagedPackageReader,
        installed_reader: InstalledPackageReader,
        staging_records: StagingRecords,
        checksum_resolver: ChecksumResolver,
    ) -> None:
        self._staged_reader = staged_reader
        self._installed_reader = installed_reader
        self._staging_records = staging_records
        self._checksum_resolver = checksum_resolver

    def select_target(self, target: Target | None) -> NameTarget | StagedTarget:
        """Return `target`, or else the directory that the recipe in the working directory has staged."""
        if target is not None:
            return require_package_target(target)
        recipe_path = Path(RECIPE_FILE).absolute()
        if not recipe_path.is_file():
            raise UsageError(
                f"Nothing to push is named, and this directory has no {RECIPE_FILE}",
                "Name a staged directory or an installed package, or run this in a recipe's directory.",
            )
        staged_directory = self._staging_records.find_staged_directory(recipe_path)
        if staged_directory is None:
            raise NotInstalledError(f"{recipe_path} has not been packaged yet", "Run `tt-model package` first.")
        return StagedTarget.from_path(staged_directory.absolute() / MANIFEST_FILE)

    def select_repo(self, target: NameTarget | StagedTarget, options: PushOptions) -> str | None:
        """Return `options.repo`, or else the origin of an installed package, which only attachments may go to.

        For a staged directory, None stands for the repo in its manifest.
        """
        if options.repo or isinstance(target, StagedTarget):
            return options.repo
        origin = self._installed_reader.find_origin(target)
        if origin is None or not options.attachments.is_requested:
            raise _create_no_repo_error()
        return origin

    def read_package(
        self, target: NameTarget | StagedTarget, repo: str | None, options: AttachmentOptions
    ) -> tuple[PackageVersion, LocalSource]:
        """Return the version of `target`, and a source that lists every file to send to `repo`."""
        if isinstance(target, StagedTarget):
            content = self._staged_reader.read(target.manifest_path, repo, options)
        else:
            content = self._installed_reader.read(target, options)
        version = content.version
        source = content.source
        if options.needs_weights_checksums:
            version = self._checksum_resolver.add_weights_checksums(version)
        for blob in version.blobs:
            source.get_local_path(blob)  # This raises if the file is missing. It is hashed only if it has to be sent.
        if content.needs_pins or (options.is_requested and not has_pinned_weights(version.manifest)):
            pins = MirrorPins.from_version(version, version.mirrored or Reference(repo or "").is_registry)
            if pins.is_needed_for(version.manifest):
                source = add_file(source, PINS_FILE, pins.to_json(version.manifest_bytes))
        return version, source


class PackagePusher:
    """Runs `push`: validates the options, collects the files and attachments, and uploads them."""

    def __init__(
        self,
        *,
        preparer: PushPreparer,
        attachment_collector: AttachmentCollector,
        hub_publisher: HubPublisher,
        registry_publisher: RegistryPublisher,
        reporter: Reporter,
    ) -> None:
        self._preparer = preparer
        self._attachment_collector = attachment_collector
        self._hub_publisher = hub_publisher
        self._registry_publisher = registry_publisher
        self._reporter = reporter

    def push(self, target: Target | None, options: PushOptions) -> PushResult:
        """Upload `target`, a staged directory or an installed package. Only missing files are sent."""
        options.release.check()
        if options.publish and options.private:
            raise UsageError("--publish lists a package for everyone, and --private hides it", "Use only one of them.")
        target = self._preparer.select_target(target)
        repo = self._preparer.select_repo(target, options)
        _check_weights_destination(repo, options.attachments)
        version, source = self._preparer.read_package(target, repo, options.attachments)

        repo = repo or version.manifest.repo
        if not repo:
            raise _create_no_repo_error()
        destination = _parse_destination(repo)
        _check_plain_model_destination(version.manifest, destination)
        card = _prepare_card(version.manifest, source, repo)
        if destination.is_registry and (options.publish or options.private is not None):
            raise UsageError(
                "--private, --public and --publish only apply to the Hub", "Set the visibility in the registry itself."
            )

        with (
            self._reporter.scope(version.id),
            self._attachment_collector.collect(version, options.attachments, destination.name) as attachments,
        ):
            is_installed = isinstance(target, NameTarget)
            payload = PushPayload(version, source, card, options.release, attachments, is_installed)
            if destination.is_registry:
                return self._registry_publisher.push(payload, destination)
            private = False if options.publish else options.private
            return self._hub_publisher.push(payload, destination.name, private=private, publish=options.publish)


def _create_no_repo_error() -> UsageError:
    return UsageError("No destination repository given", "Add --repo ORG/NAME or --repo oci://HOST/REPO:TAG.")


def _check_weights_destination(repo: str | None, options: AttachmentOptions) -> None:
    if options.with_weights and not (Reference(repo or "").is_registry or options.with_cache):
        raise UsageError(
            "--with-weights needs a registry, because on the Hub the weights stay in their own repo",
            "Add --repo oci://HOST/REPO:TAG. With --with-cache, it sends the converted tensors to the Hub too.",
        )


def _parse_destination(repo: str) -> Reference:
    """Parse `repo`, whose only allowed revision is the tag of a registry."""
    with suppress_and_log(UsageError):
        reference = parse_reference(repo)
        has_valid_revision = not reference.revision or (reference.is_registry and ":" not in reference.revision)
        if has_valid_revision and not (reference.is_short_name or reference.quantisation):
            return reference
    raise UsageError(f"Cannot push to {repo}", "Use --repo ORG/NAME, or oci://HOST/REPO:TAG in lower case.")


def _check_plain_model_destination(manifest: Manifest, destination: Reference) -> None:
    """Reject a push of a plain model over the repo of its weights, its image or its base runtime."""
    plain = manifest.extensions.plain
    if not plain:
        return
    fix = "Push the package to a repository of its own."
    if destination.matches_id(plain.model):
        raise UsageError(f"{destination.name} is where the weights are from", fix)
    if destination.repository == manifest.image.registry:
        raise UsageError(f"{destination.name} is where the image is from", fix)
    if plain.runtime and destination.matches_id(parse_reference(plain.runtime).name):
        raise UsageError(
            f"{destination.name} is the package that lends the runtime", "Push to a repository of its own."
        )


def _prepare_card(manifest: Manifest, source: LocalSource, repo: str) -> str:
    """Return the card in `source` with current results and with commands for `repo`, or else a generated card."""
    if CARD_FILE in source.contents:
        card = decode_card(source.read(CARD_FILE), str(source.contents[CARD_FILE]))
        card = update_results_section(card, manifest)
        if manifest.repo:
            card = retarget_commands(card, manifest.repo, repo)
    else:
        card = render_card(manifest, repo)
    is_listed(card)  # This raises if the front matter is invalid.
    return card
