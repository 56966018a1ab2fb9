"""Adds a recipe's side files to the blobs of the package that is being built."""

from pathlib import Path
from tempfile import TemporaryDirectory

from ttmodel.builder.addresses import strip_credentials
from ttmodel.builder.recipe.sources import SideFileSource
from ttmodel.builder.staging import Staging
from ttmodel.builder.trees import expand_user
from ttmodel.errors import BuildError, Error, IntegrityError, InvalidFileError
from ttmodel.events import ignore_event
from ttmodel.manifest.file import File
from ttmodel.remotes.access import RemoteAccess
from ttmodel.remotes.directory import DirectoryDestination
from ttmodel.transfer.checksums import hash_file
from ttmodel.transfer.copy import copy_files
from ttmodel.transfer.local import LocalSource
lazy from ttmodel.transfer.http import PlainEndpoint


def add_side_file(
    source: SideFileSource, field: str, recipe_directory: Path, staging: Staging, remotes: RemoteAccess
) -> File:
    """Copy or download `source` into the new staged directory. `field` names it in errors.

    A file with a known checksum is taken from the previous build if that has it.
    """
    with TemporaryDirectory(dir=staging.output_directory) as download_directory:
        path = staging.target / f"image/blobs/sha256/{source.sha256}"
        if source.file:
            path = recipe_directory / expand_user(source.file)
            if not path.is_file():
                raise InvalidFileError(
                    f"{field}: there is no file {path}", "The path is relative to the recipe's directory."
                )
        elif not path.is_file() or hash_file(source.path, path).hex != source.sha256:
            path = Path(download_directory, "download")
            _download_file(str(source.url), field, path, remotes)
        file = hash_file(source.path, path)
        if source.sha256 not in (None, file.hex):
            raise IntegrityError(
                f"{field}: the file has the sha256 {file.hex}, but the recipe says {source.sha256}",
                "Find out why it changed. If the change is expected, put the new value in the recipe.",
            )
        blob = File.from_digest(file.digest, file.size)
        copy_files({blob: LocalSource({blob.path: path})}, DirectoryDestination(staging.output_directory), ignore_event)
    (staging.output_directory / blob.path).chmod(0o644)  # The checks read it as another user.
    return file


def _download_file(url: str, field: str, path: Path, remotes: RemoteAccess) -> None:
    """`copy_files` cannot fetch it, because its size is unknown."""

    def write_response() -> None:
        with remotes.http.open(PlainEndpoint(url), url) as response, path.open("wb") as file:
            file.writelines(response.iter_bytes())

    try:
        remotes.http.run_with_retries("The download", write_response)
    except Error as error:
        raise BuildError(
            f"{field}: cannot fetch {strip_credentials(url)}",
            "Check the address, HTTPS_PROXY and SSL_CERT_FILE, or save the file and name it with `file`.",
            [strip_credentials(error.cause)],
        ) from error
