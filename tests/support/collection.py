"""Fails if pytest does not collect a test file. scripts/test runs it in the root of the checkout.

pytest silently skips a directory named `build`, a file with an unusual name and a file without tests.
"""

import contextlib
import io
import os
import re
import sys
from pathlib import Path

import pytest

TESTS = Path("tests")


class Recorder:
    """Sees each test before options such as `-m` and `-k` deselect it."""

    def __init__(self):
        self.files = set()

    def pytest_itemcollected(self, item):
        self.files.add(item.path.resolve())


def is_test_file(path):
    """Only conftest.py and the modules of tests/support may be without tests."""
    if re.search(rb"^((async )?def test|class Test)", path.read_bytes(), re.MULTILINE):
        return True
    is_support = path.is_relative_to(TESTS / "support") and not path.match("test_*.py")
    return not is_support and path.name not in ("conftest.py", "__init__.py")


def main():
    recorder, output = Recorder(), io.StringIO()
    os.environ.pop("PYTEST_ADDOPTS", None)
    with contextlib.redirect_stdout(output):
        status = pytest.main(["--collect-only", "-qq"], plugins=[recorder])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
        sys.exit(output.getvalue())
    uncollected_paths = [
        path for path in sorted(TESTS.rglob("*.py")) if is_test_file(path) and path.resolve() not in recorder.files
    ]
    if uncollected_paths:
        sys.exit("\n".join(f"{path}: pytest collects no test from this file" for path in uncollected_paths))
    print(f"pytest collects all {len(recorder.files)} test files")


if __name__ == "__main__":
    sys.path.remove(str(Path(__file__).resolve().parent))  # The tests must import the same modules as under pytest.
    main()
