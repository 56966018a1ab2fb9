import hashlib
import os

import pytest

from ttmodel.builder.code import compute_code_sha256, copy_code, select_code
from ttmodel.errors import BuildError


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def test_the_digest_orders_paths_by_component(tmp_path):
    write_files(tmp_path, {"a.py": "2", "a/x": "1"})
    assert compute_code_sha256(tmp_path) == hashlib.sha256(b"a/x1a.py2").hexdigest()


def test_caches_and_data_files_are_skipped_unless_listed(tmp_path):
    names = [
        "m/net.py",
        "m/__pycache__/net.pyc",
        "m/big.bin",
        "m/table.bin",
        ".git/config",
        "m/.cache/huggingface/.gitignore",
        ".env",
        "out/x/y",
    ]
    write_files(tmp_path, dict.fromkeys(names, ""))
    code = select_code(tmp_path, [".", "m/table.bin"], excluded_paths=[tmp_path / "out/x"])
    assert list(map(str, code.files)) == ["m/net.py", "m/table.bin"]
    assert list(map(str, code.skipped_data_files)) == [".env", "m/big.bin"]
    with pytest.raises(BuildError, match="the Hub rejects"):
        select_code(tmp_path, ["m/.cache/huggingface"])


def test_the_copy_follows_links_and_is_readable_by_any_user(tmp_path):
    write_files(tmp_path, {"elsewhere/run.sh": "true", "recipe/m/net.py": "N = 1"})
    (tmp_path / "recipe/m/tools").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/run.sh").chmod(0o700)
    (tmp_path / "recipe/m/net.py").chmod(0o600)
    copy_code(select_code(tmp_path / "recipe", ["m/"]), tmp_path / "code")
    modes = {path.name: path.lstat().st_mode for path in (tmp_path / "code").rglob("*")}
    assert modes == {"m": 0o40755, "tools": 0o40755, "run.sh": 0o100755, "net.py": 0o100644}


@pytest.mark.parametrize(
    ("modify_directory", "expected_message"),
    [
        (lambda directory: directory.rename(directory.with_name("models")), "Did you mean `models`"),
        (lambda directory: (directory / "up").symlink_to(directory), "contains it"),
        (lambda directory: (directory / "gone").symlink_to("nowhere"), "broken link"),
        (lambda directory: os.mkfifo(directory / "pipe"), "neither a file nor a directory"),
    ],
)
def test_a_path_that_cannot_be_packaged_is_reported(tmp_path, modify_directory, expected_message):
    write_files(tmp_path, {"model/net.py": ""})
    modify_directory(tmp_path / "model")
    with pytest.raises(BuildError, match=expected_message):
        select_code(tmp_path, ["model"])
