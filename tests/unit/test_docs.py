import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("packages/*/README.md")]
MAX_GUIDE_WORD_COUNT = 10_000


def test_the_command_reference_is_current():
    generated = subprocess.run([sys.executable, ROOT / "scripts/cli_reference.py"], capture_output=True, check=True)
    assert generated.stdout == (ROOT / "docs/cli.md").read_bytes(), "run scripts/cli_reference.py > docs/cli.md"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_anchors_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_every_tt_model_variable_is_documented():
    source = "".join(path.read_text() for path in ROOT.glob("src/**/*.py"))
    manual = "".join(page.read_text() for page in PAGES)
    assert [name for name in set(re.findall(r"TT_MODEL_[A-Z_]+", source)) if name not in manual] == []


def test_guides_stay_under_the_word_limit():
    word_count = sum(len(guide.read_text().split()) for guide in ROOT.glob("docs/guides/*.md"))
    assert 0 < word_count < MAX_GUIDE_WORD_COUNT


def test_readme_links_every_page():
    readme = (ROOT / "README.md").read_text()
    paths = [str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md")]
    assert [path for path in paths if f"]({path})" not in readme] == []
