import pytest

from ttmodel.builder.staging import Staging
from ttmodel.errors import ConflictError
from ttmodel.manifest.model import MANIFEST_FILE


@pytest.mark.parametrize("names", [["README.md"], [MANIFEST_FILE, "notes.txt"]])
def test_a_directory_with_user_files_is_never_replaced(tmp_path, names):
    staging = Staging(tmp_path / "tiny")
    with pytest.raises(ConflictError, match="--out"), staging.open(lambda: None):
        staging.target.mkdir()
        for name in names:
            (staging.target / name).write_text("mine")
    assert sorted(path.name for path in staging.target.iterdir()) == sorted(names)


def test_the_backup_from_a_killed_run_is_restored(tmp_path):
    staging = Staging(tmp_path / "tiny")
    (staging.work_directory / "previous").mkdir(parents=True)
    (staging.work_directory / "previous" / MANIFEST_FILE).write_text("old")
    with pytest.raises(KeyboardInterrupt), staging.open(lambda: None):
        raise KeyboardInterrupt
    assert (staging.target / MANIFEST_FILE).read_text() == "old"
    assert not staging.output_directory.exists()
