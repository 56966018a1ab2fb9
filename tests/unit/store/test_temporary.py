import pytest

from ttmodel.events import Reporter
from ttmodel.store.layout import StoreLayout
from ttmodel.store.temporary import TemporaryFiles, Workspace
from ttmodel.utils.resources import DEFAULT_STARTER


@pytest.fixture
def layout(tmp_path):
    return StoreLayout(tmp_path / "store")


@pytest.fixture
def temporary_files(tmp_path, layout):
    return TemporaryFiles(layout=layout, get_weights_root=lambda: tmp_path / "weights", reporter=Reporter())


def create_file(directory):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "data").write_bytes(b"x" * 4096)


def test_files_without_a_lock_are_listed_and_removed(temporary_files, layout):
    directories = [layout.incoming, layout.builds / DEFAULT_STARTER, layout.scratch / "0123"]
    for directory in directories:
        create_file(directory)
    assert temporary_files.list_abandoned() == directories
    assert temporary_files.remove_abandoned() >= 3 * 4096
    assert not any(directory.exists() for directory in directories)
    assert list(layout.scratch.iterdir()) == []


def test_files_in_use_stay_until_their_block_ends(temporary_files):
    with (
        temporary_files.create_directory() as scratch_directory,
        temporary_files.open_import_directories() as import_directories,
        temporary_files.open_starter_directory() as output_directory,
    ):
        directories = [scratch_directory, import_directories.weights, output_directory / DEFAULT_STARTER]
        for directory in directories:
            create_file(directory)
        assert temporary_files.list_abandoned() == []
        assert temporary_files.remove_abandoned() == 0
        assert all(directory.exists() for directory in directories)
    assert not any(directory.exists() for directory in directories)


def test_optional_lock_that_cannot_be_created_does_not_stop_the_block(tmp_path):
    (tmp_path / "file").touch()
    directory = tmp_path / "work"
    workspace = Workspace(tmp_path / "file" / "lock", lambda: [directory])
    with workspace.acquire(is_lock_optional=True) as has_lock:
        create_file(directory)
    assert not has_lock
    assert not directory.exists()
