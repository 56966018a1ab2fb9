"""Runs Python code in a new image, to check it and to list its packages."""

from collections.abc import Sequence
from pathlib import PurePosixPath

from ttmodel.builder.build_tracker import TemporaryBuildNames
from ttmodel.builder.checks import FREEZE_ALL_SCRIPT, FREEZE_CHECK, parse_freeze_output
from ttmodel.builder.context import Check
from ttmodel.builder.job import BuildJob
from ttmodel.builder.recipe.partial_manifest import LOCK_FILE
from ttmodel.engine.builder import CHECK_UID, ImageBuilder
from ttmodel.errors import BuildError
from ttmodel.events import Reporter
from ttmodel.manifest.file import File
from ttmodel.utils.formatting import format_count

_SYSTEM_DIRECTORIES = ("/bin", "/usr/bin", "/usr/local/bin")
_TRACEBACK_HEADING = "Traceback (most recent call last):"


class ImageChecker:
    """Runs temporary containers of the image that a build has tagged as `final_tag`."""

    def __init__(self, *, reporter: Reporter, image_builder: ImageBuilder) -> None:
        self._reporter = reporter
        self._image_builder = image_builder

    def run_checks(
        self, job: BuildJob, names: TemporaryBuildNames, checks: Sequence[Check], side_files: Sequence[File]
    ) -> None:
        """Run `checks` with `side_files` mounted, and raise `BuildError` for the first that fails."""
        if not checks:
            return
        with self._reporter.step("verify", f"Running {format_count(len(checks), 'check')} in the image"):
            for check in checks:
                self._run_check(job, names, check, side_files)

    def freeze_requirements(self, job: BuildJob, names: TemporaryBuildNames, command: Sequence[str]) -> str:
        """Return a lock file of the Python packages in the image. It is empty if the image has no Python.

        A program that `command` names by its full path may belong to a virtual environment that is not on the PATH.
        """
        if job.recipe.tt_metal:
            return parse_freeze_output(self._run_check(job, names, FREEZE_CHECK, ()))
        programs = [PurePosixPath(argument) for argument in command]
        interpreters = [str(program.with_name("python3")) for program in programs if _is_in_virtualenv(program)]
        for interpreter in (*interpreters, "python3", "python"):
            result = self._image_builder.run(
                names.container_name, names.final_tag, ["-c", FREEZE_ALL_SCRIPT], {}, entrypoint=interpreter
            )
            if not result.failure:
                return parse_freeze_output(result.output)
            if not result.not_found:
                self._reporter.warn(
                    f"{LOCK_FILE} is empty, because the image's Python cannot list its packages: {result.failure[-1]}"
                )
                break
        return ""

    def _run_check(self, job: BuildJob, names: TemporaryBuildNames, check: Check, side_files: Sequence[File]) -> str:
        mounts = {file.path: job.layout_directory / file.layout_path for file in side_files}
        entrypoint = "python3" if job.has_custom_image else None
        command = ["-c", check.source] if entrypoint else ["python3", "-c", check.source]
        result = self._image_builder.run(names.container_name, names.final_tag, command, mounts, entrypoint)
        if result.not_found:
            raise BuildError(
                f"{check.name} is Python code, and the image has no python3", "Install it, or remove `verify`."
            )
        if result.failure:
            raise BuildError(
                f"{check.name} failed in the image",
                f"{check.fix} Checks run as uid {CHECK_UID}, which owns nothing, with no network, weights or device.",
                # With the heading, it would look like a crash of tt-model.
                [line for line in result.failure if line != _TRACEBACK_HEADING],
            )
        return result.output


def _is_in_virtualenv(program: PurePosixPath) -> bool:
    directory = program.parent
    return directory.is_absolute() and directory.name == "bin" and str(directory) not in _SYSTEM_DIRECTORIES
