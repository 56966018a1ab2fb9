"""The contract of every source and destination. A new backend needs one class and one entry in `BACKENDS`."""

import io
import json
import platform
from contextlib import ExitStack
from dataclasses import replace

import httpx2
import huggingface_hub
import pytest
from huggingface_hub import constants
from support.pulls import compute_sha256, flip_byte, generate_random_bytes
from support.registry import Registry

from ttmodel.client import Client
from ttmodel.errors import Error, RemoteFileNotFoundError, RemoteNotFoundError
from ttmodel.events import ignore_event
from ttmodel.manifest.file import File
from ttmodel.manifest.model import MANIFEST_FILE
from ttmodel.oci.layout import INDEX_FILE, create_index, find_image
from ttmodel.packages.candidates import read_staged_package
from ttmodel.packages.local_files import LocalFiles
from ttmodel.packages.local_package import LocalPackage
from ttmodel.remotes.archive import ArchiveSource, open_archive_destination
from ttmodel.remotes.archive_contents import encode_archive_contents
from ttmodel.remotes.directory import DirectoryDestination, create_directory_source
from ttmodel.remotes.hub import HubDestination, HubSource
from ttmodel.remotes.registry import RegistryDestination, RegistrySource
from ttmodel.remotes.repository import Repository
from ttmodel.services import Services
from ttmodel.transfer.copy import copy_files
from ttmodel.transfer.local import LocalSource
from ttmodel.transfer.transfer import Transfer

SIDE_FILE = generate_random_bytes(1_100_000)


class Backend:
    """A source and its destination. `list_stored_paths` returns the files that may contain `SIDE_FILE`."""

    def __init__(self, cli, version, name, stack):
        self.cli = cli
        self.version = version
        self.name = name
        self.directory = cli.directory / name
        self.services = Client().services

    def with_index(self, files):
        index = create_index(self.version.image.manifest)
        return {**files, File.from_bytes(INDEX_FILE, index): LocalSource({INDEX_FILE: index})}

    def corrupt_side_file(self):
        for path in filter(lambda path: path.is_file() and SIDE_FILE in path.read_bytes(), self.list_stored_paths()):
            flip_byte(path, path.read_bytes().index(SIDE_FILE) + 9)

    def list_stored_paths(self):
        return self.directory.rglob("*")


class DirectoryBackend(Backend):
    def write_files(self, files):
        copy_files(self.with_index(files), DirectoryDestination(self.directory), ignore_event)

    def create_source(self):
        return create_directory_source(self.directory / MANIFEST_FILE)


class ArchiveBackend(Backend):
    def write_files(self, files):
        self.directory.mkdir(exist_ok=True)
        with open_archive_destination(
            self.directory / "it.tar", encode_archive_contents(self.version, False, [])
        ) as destination:
            copy_files(files, destination, ignore_event)

    def create_source(self):
        if not (self.directory / "it.tar").exists():
            raise RemoteNotFoundError("There is no archive", "")
        return ArchiveSource(io.BytesIO((self.directory / "it.tar").read_bytes()), "it.tar")


class HubBackend(Backend):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.repo = self.cli.hub.ensure_repo(f"acme/{self.name}", allowed=list(self.cli.hub.users))
        self.repo.commit({".gitattributes": ""})

    def write_files(self, files):
        head = self.services.remotes.hub.resolve(self.repo.id, None)
        published = {file.path: file for file in self.services.remotes.hub.iter_files(head)}
        destination = HubDestination(
            self.services.remotes.create_hub_writer(self.repo.id), head.commit, published, (), "Copy"
        )
        return copy_files(self.with_index(files), destination, ignore_event)

    def create_source(self):
        return HubSource(self.services.remotes.hub, self.services.remotes.hub.resolve(self.repo.id, None))

    def list_stored_paths(self):
        return {blob.file for blob in self.repo.list_files().values()}


class RegistryBackend(Backend):
    def __init__(self, cli, version, name, stack):
        super().__init__(cli, version, name, stack)
        self.repository = f"{stack.enter_context(Registry(self.directory)).host}/acme/{name}"

    def write_files(self, files):
        repository = Repository(self.services.remotes.http, self.repository, writing=True)
        return copy_files(files, RegistryDestination(repository, "v1", self.version.image), ignore_event)

    def create_source(self):
        return RegistrySource(Repository(self.services.remotes.http, self.repository), "v1")


class StoreBackend(Backend):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        settings = self.services.settings
        environ = {**settings.environ, "XDG_CACHE_HOME": str(self.directory)}
        self.services = Services(settings=replace(settings, environ=environ), reporter=self.services.reporter)

    def write_files(self, files):
        destination = self.services.package_downloader.create_destination(self.version, image_id=None)
        image_id = copy_files(files, destination, ignore_event)
        self.services.installer.activate(LocalPackage(self.version, image_id))

    def create_source(self):
        installed = self.services.storage.index.get(self.version.id)
        if not installed:
            raise RemoteNotFoundError("It is not installed", "")
        return LocalFiles(self.services.storage, installed.current).create_source(with_weights=False)


BACKENDS = [DirectoryBackend, ArchiveBackend, HubBackend, RegistryBackend, StoreBackend]


@pytest.fixture
def staged(cli, monkeypatch):
    """A directory whose manifest has a byte order mark and odd spacing, which a copy must not normalise."""
    for name, value in {**cli.env, "HF_TOKEN": cli.hub.create_token(), "no_proxy": "*"}.items():
        monkeypatch.setenv(name, value)
    settings = {"ENDPOINT": cli.hub.url, "HF_HUB_CACHE": str(cli.home / "hf"), "HF_HUB_DISABLE_XET": True}
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    side_file = {"path": "/data/words", "digest": f"sha256:{compute_sha256(SIDE_FILE)}", "size": len(SIDE_FILE)}
    package = cli.stage(
        shape="containerd", edit=lambda manifest: manifest.update(extensions={"side_files": [side_file]})
    )
    package.image.get_blob_path(side_file["digest"]).write_bytes(SIDE_FILE)
    (package.directory / MANIFEST_FILE).write_text(json.dumps(package.manifest, indent=3), "utf-8-sig")
    yield package.directory
    huggingface_hub.set_client_factory(lambda: httpx2.Client(follow_redirects=True))


@pytest.fixture
def version(staged):
    return Client().services.metadata_resolver.resolve_image(read_staged_package(staged / MANIFEST_FILE)).version


@pytest.fixture
def create_backend(cli, staged, version):
    """A factory for backends. With `populated`, the backend contains the staged package."""

    def create_instance(backend_class, name, populated=False):
        backend = backend_class(cli, version, name, stack)
        if populated:
            backend.write_files(
                dict.fromkeys(version.list_files(False), create_directory_source(staged / MANIFEST_FILE))
            )
        return backend

    with ExitStack() as stack:
        yield create_instance


def is_empty(backend):
    try:
        backend.create_source().read(MANIFEST_FILE)
    except Error:
        return True
    return False


@pytest.mark.parametrize("backend_class", BACKENDS)
def test_every_source_copies_every_byte_to_every_destination(create_backend, staged, version, backend_class):
    origin = create_backend(backend_class, "origin", populated=True)
    for target_class in BACKENDS:
        target = create_backend(target_class, target_class.__name__.lower())
        assert is_empty(target)
        target.write_files(dict.fromkeys(version.list_files(False), origin.create_source()))
        source = target.create_source()
        assert source.read(MANIFEST_FILE) == (staged / MANIFEST_FILE).read_bytes(), target_class
        image, _ = find_image(source.read(INDEX_FILE), lambda blob: read_file(blob, source), platform.machine(), None)  # noqa: B023
        assert image == version.image, target_class
        assert [read_file(blob, source) for blob in version.blobs] == [
            (staged / blob.path).read_bytes() for blob in version.blobs
        ]


def read_file(file, source):
    return Transfer(file, source, ignore_event).read()


@pytest.mark.parametrize("backend_class", BACKENDS)
def test_a_corrupt_source_commits_nothing_at_any_destination(create_backend, version, backend_class):
    origin = create_backend(backend_class, "origin", populated=True)
    origin.corrupt_side_file()
    for target_class in BACKENDS:
        target = create_backend(target_class, target_class.__name__.lower())
        with pytest.raises(Error, match="does not match its checksum"):
            target.write_files(dict.fromkeys(version.list_files(False), origin.create_source()))
        assert is_empty(target), target_class


@pytest.mark.parametrize("backend_class", BACKENDS)
def test_a_source_serves_a_range_and_raises_for_a_missing_file(create_backend, version, backend_class):
    source = create_backend(backend_class, "origin", populated=True).create_source()
    with source.open(*version.side_files.values(), 5, 1000) as stream:
        assert b"".join(stream.blocks) == (SIDE_FILE if stream.ignores_range else SIDE_FILE[5:1000])
    with pytest.raises(RemoteFileNotFoundError):
        source.read("absent.json")


@pytest.mark.parametrize(
    "backend_class", [backend_class for backend_class in BACKENDS if backend_class is not ArchiveBackend]
)
def test_a_destination_does_not_read_the_large_files_that_it_has(create_backend, staged, version, backend_class):
    target = create_backend(backend_class, "target", populated=True)
    (staged / version.side_files["/data/words"].path).unlink()
    target.write_files(dict.fromkeys(version.list_files(False), create_directory_source(staged / MANIFEST_FILE)))
    assert read_file(version.side_files["/data/words"], target.create_source()) == SIDE_FILE
