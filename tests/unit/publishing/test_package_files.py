from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import pytest
from support.manifests import MANIFEST
from support.users import drop_privileges

from ttmodel.errors import StorageError
from ttmodel.publishing.package_files import list_staged_files


@pytest.mark.parametrize("mode", [0o000, 0o444, 0o111])
def test_an_unreadable_directory_is_not_silently_omitted(mode):
    version = SimpleNamespace(manifest_bytes=b"{}", manifest=SimpleNamespace(evidence=()))
    with TemporaryDirectory(dir="/tmp") as name:  # Unlike `tmp_path`, its parent is accessible to every user.
        directory = Path(name)
        (directory / "code/models").mkdir(parents=True)
        (directory / "code/models/llama.py").touch()
        for path in (directory, directory / "code"):
            path.chmod(0o755)
        (directory / "code/models").chmod(mode)
        with drop_privileges(), pytest.raises(StorageError, match="code/models"):
            list_staged_files(directory / MANIFEST, version)
