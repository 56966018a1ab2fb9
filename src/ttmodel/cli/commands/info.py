import sys
from collections.abc import Iterator
from typing import Annotated, Any

from ttmodel.cli import output
from ttmodel.cli.options import Image, Json, Runtime, Target, create_option
from ttmodel.cli.session import open_client
from ttmodel.cli.summaries import format_revision_suffix, format_signers, print_profiles
from ttmodel.errors import UsageError
from ttmodel.utils.formatting import format_count, format_list, format_size
lazy from ttmodel.cards import result_tables as tables
lazy from ttmodel.cards.card import Card
lazy from ttmodel.cards.card_results import can_have_results, get_reference_scores
lazy from ttmodel.launch.scheduling import describe_accelerators
lazy from ttmodel.manifest.measurements import EvaluatedResult, ProfileResults, get_profile_results, with_measurements
lazy from ttmodel.manifest.model import Manifest
lazy from ttmodel.packages.info import PackageInfo


def run_info(
    target: Target = None,
    arch: Annotated[
        str | None, create_option("--arch ARCH", "Check against this architecture instead of this host.")
    ] = None,
    as_manifest: Annotated[bool, create_option("--manifest", "Print only the manifest.")] = False,
    image: Image = None,
    runtime: Runtime = None,
    as_json: Json = False,
) -> None:
    """Show a package's sizes, profiles and results, and whether it fits this host.

    TARGET may also be an archive. In a pipe, the manifest is printed instead of the sizes and profiles.
    """
    if as_manifest and as_json:
        raise UsageError("--manifest and --json cannot be used together", "Remove one of them.")
    as_summary = sys.stdout.isatty() and not (as_manifest or as_json)
    with open_client() as client:
        runtime_options = client.parse_runtime_options(image, runtime)
        inspector = client.services.package_inspector
        package = inspector.inspect(client.parse_target(target), with_sizes=as_summary, runtime=runtime_options)
    manifest = package.manifest
    runnable_profiles = package.runnable_profiles
    if arch is not None:
        runnable_profiles = [profile.name for profile in manifest.profiles if arch == manifest.arch]

    if as_manifest:
        output.print_json(manifest.document)
        return
    if as_json:
        output.print_json(_encode_package(package, runnable_profiles))
        return
    measurements = manifest.extensions.measurements
    if as_summary:
        output.print_pairs(_iter_summary_rows(package))
        output.print_lines("")
        print_profiles(manifest, runnable_profiles)
    else:
        output.print_json(with_measurements(manifest, ()) if measurements else manifest.document)
    if can_have_results(manifest) and (measurements or not manifest.extensions.plain):
        _print_results(manifest)
    host = arch
    if host is None:
        host = f"this host, which has {describe_accelerators(client.services.host.info)}"
    _print_status(package, runnable_profiles, host)


def _encode_package(package: PackageInfo, runnable_profiles: list[str]) -> dict[str, Any]:
    return {
        "id": package.id,
        "revision": package.revision,
        "installed": package.installed,
        "fitting_profiles": runnable_profiles,
        "signatures": package.signatures,
        "results": [_encode_profile_results(results) for results in get_profile_results(package.manifest)],
        "manifest": package.manifest.document,
    }


def _encode_profile_results(results: ProfileResults) -> dict[str, Any]:
    def encode_result(result: EvaluatedResult | None) -> dict[str, Any] | None:
        return {"stale": result.stale_reasons} if result else None

    return {
        "profile": results.profile,
        "qualified": results.is_qualified,
        "qualify": encode_result(results.qualify),
        "bench": encode_result(results.bench),
    }


def _iter_summary_rows(package: PackageInfo) -> Iterator[tuple[str, str]]:
    manifest = package.manifest
    version = package.version
    card = Card(manifest, package.id)
    yield "Package", package.id
    description = card.get_text("description")
    if description:
        yield "Description", description.partition("\n\n")[0]
    yield "Server", f"{manifest.kind} on {manifest.arch}"
    image_size = card.image_size
    if version and version.image:
        image_size = sum(blob.size for blob in version.image.blobs)
    yield "Image", f"{format_size(image_size)} (download size)" if image_size else "size unknown"
    if version:
        for pin in version.all_pins:
            weights_size = "size unknown" if pin.files is None else format_size(pin.size)
            yield "Weights", f"{weights_size}, {pin.repo_id}{format_revision_suffix(pin.commit)}"
    else:
        for ref in manifest.all_weights:
            yield "Weights", f"size unknown, {ref.repo_id}"
    side_files = manifest.extensions.side_files
    if side_files:
        total_size = sum(file.size for file in side_files)
        yield "Side files", f"{format_size(total_size)}, {format_count(len(side_files), 'file')}"


def _print_results(manifest: Manifest) -> None:
    profile_results = get_profile_results(manifest)
    reference_scores = get_reference_scores(manifest)
    for results in profile_results:
        if results.qualify:
            _print_qualification(results.profile, results.qualify, reference_scores)
        if results.bench:
            output.print_text("", f"Profile {results.profile}. {tables.describe_origin(results.bench)}")
            rows = results.bench.result["rows"]
            output.print_table(tables.build_latency_table(rows), keys=len(tables.get_shape_keys(rows)))
    startup_table = tables.build_startup_table(profile_results)
    if startup_table:
        output.print_lines("")
        output.print_table(startup_table, keys=1)
    output.print_text("", "Results, as the package's author reports them:")
    output.print_table(tables.build_overview_table(profile_results))


def _print_qualification(profile: str, qualification: EvaluatedResult, reference_scores: list[dict[str, Any]]) -> None:
    output.print_text("", f"Profile {profile}. {tables.describe_origin(qualification)}")
    failed_checks = [check for check in qualification.result["checks"] if check["outcome"] != "passed"]
    if failed_checks:
        output.print_table(tables.build_checks_table(failed_checks))
    scores = qualification.result["scores"]
    if scores:
        output.print_table(tables.build_scores_table(scores["tasks"], reference_scores), keys=2)


def _print_status(package: PackageInfo, runnable_profiles: list[str], host: str) -> None:
    state = "installed" if package.installed else "not installed"
    compatibility = f"It is built for {package.manifest.arch}; no profile fits {host}."
    if runnable_profiles:
        compatibility = f"Profiles that fit {host}: {format_list(runnable_profiles)}."
    output.print_text(
        "",
        f"{package.id}{format_revision_suffix(package.revision)} is {state}.",
        *format_signers(package.signatures),
        compatibility,
    )
