"""docs/architecture.md names only code that exists, and says where every command is."""

import re
from pathlib import Path

from ttmodel.cli.app import VERBS

ROOT = Path(__file__).parents[2]
SOURCE_ROOT = ROOT / "src/ttmodel"
PAGE = (ROOT / "docs/architecture.md").read_text()
COMMAND_SECTION = PAGE.split("\n## ")[1]
COMMAND_ROWS = re.findall(r"^\| (`.*`) \| `(.*\.py)` \|(?: `(\w+)`)? \|$", COMMAND_SECTION, re.MULTILINE)


def test_every_command_has_a_row():
    assert {*re.findall(r"`([a-z]+)", commands) for commands, _, _ in COMMAND_ROWS} == set(VERBS)


def test_every_class_is_in_the_module_of_its_row():
    for _, module_path, class_name in COMMAND_ROWS:
        assert not class_name or f"class {class_name}" in (SOURCE_ROOT / module_path).read_text(), module_path


def test_every_named_module_exists():
    module_paths = set(re.findall(r"`([a-z_/]+\.py)`", PAGE))
    assert [path for path in module_paths if not (SOURCE_ROOT / path).exists() and not (ROOT / path).exists()] == []
