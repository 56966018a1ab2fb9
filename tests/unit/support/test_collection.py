import os
import shutil
import subprocess
import sys
from pathlib import Path

from support.authors import write_files

TEST_SOURCE = "def test_it():\n    pass\n"
COLLECTED = {
    "tests/test_quick.py": TEST_SOURCE,
    "tests/deep/test_slow.py": f"import pytest\n@pytest.mark.slow\n{TEST_SOURCE}",
    "tests/conftest.py": "",
    "tests/support/helper.py": "",
}
MISSED = {
    "tests/build/test_in_a_skipped_directory.py": TEST_SOURCE,
    "tests/.hidden/test_hidden.py": TEST_SOURCE,
    "tests/misnamed.py": TEST_SOURCE,
    "tests/support/misnamed.py": TEST_SOURCE,
    "tests/support/test_empty.py": "",
    "tests/test_misnamed_function.py": "def check_it():\n    pass\n",
    "tests/test_skipped.py": f"import pytest\npytest.importorskip('not_installed')\n{TEST_SOURCE}",
}


def run_collection_check(directory, files):
    shutil.copy(Path(__file__).parents[3] / "pyproject.toml", write_files(directory, files))
    env = os.environ | {"PYTEST_ADDOPTS": "--ignore=tests/deep", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, Path(__file__).parents[2] / "support/collection.py"]
    return subprocess.run(command, cwd=directory, env=env, capture_output=True, text=True)


def test_slow_tests_helpers_and_the_users_options_are_accepted(tmp_path):
    result = run_collection_check(tmp_path, COLLECTED)
    assert (result.returncode, result.stdout) == (0, "pytest collects all 2 test files\n")


def test_each_uncollected_file_is_reported(tmp_path):
    result = run_collection_check(tmp_path, COLLECTED | MISSED)
    assert result.returncode == 1
    assert {line.partition(":")[0] for line in result.stderr.splitlines()} == set(MISSED)


def test_a_file_that_cannot_be_imported_fails(tmp_path):
    result = run_collection_check(tmp_path, COLLECTED | {"tests/test_broken.py": "import not_installed\n"})
    assert result.returncode == 1
    assert "test_broken.py" in result.stderr
