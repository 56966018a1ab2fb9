"""`tt-model pull`."""

from pathlib import Path
from typing import Annotated

from ttmodel.cli import output
from ttmodel.cli.options import Image, Json, Runtime, Target, create_ignored_option, create_option
from ttmodel.cli.session import open_client
from ttmodel.cli.summaries import format_changes, format_revision_suffix, print_batch_summary, print_pull_result
from ttmodel.errors import UsageError
from ttmodel.utils.formatting import format_count, format_size
lazy from ttmodel.packages.results import PullPreview


def run_pull(
    target: Target = None,
    all_packages: Annotated[bool, create_option("--all", "Update every package that `outdated` lists.")] = False,
    with_weights: Annotated[bool, create_option("--with-weights", "Also download the weights.")] = False,
    dry_run: Annotated[bool, create_option("--dry-run", "Show what would be downloaded, and change nothing.")] = False,
    xet: Annotated[bool, create_option("--xet", "Download weights with Xet. If it stalls, use HTTP instead.")] = False,
    image: Image = None,
    runtime: Runtime = None,
    as_json: Json = False,
    force: Annotated[bool, create_ignored_option("--force")] = False,
    arch: Annotated[str | None, create_ignored_option("--arch")] = None,
    models_dir: Annotated[Path | None, create_ignored_option("--models-dir")] = None,
) -> None:
    """Install or update a package or a plain model. An interrupted pull resumes.

    Weights are stored in your Hugging Face cache.
    """
    if all_packages:
        if (target, image, runtime) != (None, None, None):
            raise UsageError("--all cannot be used with a TARGET, --image or --runtime", "Remove one of them.")
        if dry_run:
            _print_update_previews(with_weights=with_weights, as_json=as_json)
        else:
            _pull_all(with_weights=with_weights, xet=xet, as_json=as_json)
        return
    if dry_run:
        with open_client() as client:
            preview = client.pull(target, with_weights=with_weights, image=image, runtime=runtime, dry_run=True)
        if as_json:
            output.print_json(preview.to_json())
        else:
            _print_preview(preview)
        preview.raise_first_error()
        return
    with open_client() as client:
        result = client.pull(target, with_weights=with_weights, xet=xet, image=image, runtime=runtime)
    if as_json:
        output.print_json(result.to_json())
    elif result.is_new:
        print_pull_result("Pulled", result)
    elif result.is_unchanged:
        print_pull_result("Up to date:", result)
    else:
        print_pull_result("Updated", result)


def _pull_all(*, with_weights: bool, xet: bool, as_json: bool) -> None:
    with open_client() as client:
        batch = client.services.package_updater.pull_all(with_weights=with_weights, xet=xet)
    if as_json:
        output.print_json([result.to_json() for result in batch.results])
    else:
        for result in batch.results:
            print_pull_result("Updated", result)
            output.print_lines("")
        print_batch_summary(batch)
    batch.raise_errors()


def _print_update_previews(*, with_weights: bool, as_json: bool) -> None:
    with open_client() as client:
        batch = client.services.package_updater.preview_all(with_weights=with_weights)
    if as_json:
        output.print_json([preview.to_json() for preview in batch.results])
    else:
        for preview in batch.results:
            _print_preview(preview)
            output.print_lines("")
        print_batch_summary(batch)
    batch.raise_errors()


def _print_preview(preview: PullPreview) -> None:
    output.print_lines(f"{preview.id}{format_revision_suffix(preview.revision)}", *format_changes(preview.changes), "")
    download_rows = [
        (
            part.name,
            part.access,
            format_size(part.bytes_here),
            format_size(part.bytes_to_fetch),
            format_count(part.files_to_fetch, "file"),
        )
        for part in preview.parts
    ]
    output.print_table([("PART", "ACCESS", "PRESENT", "TO DOWNLOAD", "FILES"), *download_rows])
    if preview.filesystems:
        output.print_lines("")
        filesystem_rows = [
            (
                filesystem.path,
                format_size(filesystem.bytes_needed),
                format_size(filesystem.bytes_free),
                ", ".join(filesystem.holds),
            )
            for filesystem in preview.filesystems
        ]
        output.print_table([("FILESYSTEM", "NEEDED", "FREE", "FOR"), *filesystem_rows])
    output.print_text("", f"Hardware: {preview.hardware_warning or 'fits this host'}")
