import pytest
from markdown_it import MarkdownIt

from ttmodel.cards import card_results
from ttmodel.cards.card_release import END_MARKER, update_release_section
from ttmodel.manifest.release import make_release


def create_release(changelog, tag="1.0"):
    return make_release(tag, "2026-03-04T05:06:07.000+00:00", changelog, b"{}")


def test_the_section_is_added_once_replaced_in_place_and_emptied():
    assert update_release_section("# Card\n", None) == "# Card\n"
    first = update_release_section("# Card\n", create_release("Old")) + "\n## Mine\n"
    second = update_release_section(first, create_release("New", "2.0"))
    assert "Old" not in second
    assert second.index("`2.0` was published on 2026-03-04") < second.index("## Mine")
    assert "Release notes" not in update_release_section(second, None)


@pytest.mark.parametrize("changelog", [END_MARKER, card_results.BEGIN_MARKER, "```\nopen", "<details>", "<!-- open"])
def test_release_notes_cannot_escape_their_section(changelog):
    card = update_release_section("# Card\n", create_release(f"Before\n\n{changelog}\n\nAfter"))
    assert MarkdownIt().render(f"{card}\n# Next").endswith("<h1>Next</h1>\n")
    assert card_results.BEGIN_MARKER not in card
    assert update_release_section(card, create_release("Plain")) == update_release_section(
        "# Card\n", create_release("Plain")
    )
