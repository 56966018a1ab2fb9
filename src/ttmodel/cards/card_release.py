"""The card's section of release notes. It is between two markers, so that the next push can replace it."""

from ttmodel.cards.markdown import format_code, sanitize_blocks
from ttmodel.manifest.release import Release

BEGIN_MARKER = "<!-- tt-model writes the release from here -->"
END_MARKER = "<!-- tt-model writes the release up to here -->"


def update_release_section(card: str, release: Release | None) -> str:
    """Return `card` with the section for `release`, which is appended if it is missing. None empties the section."""
    before, marker, rest = card.rpartition(BEGIN_MARKER)
    if marker and END_MARKER in rest:
        return before + _render_section(release) + rest.partition(END_MARKER)[2]
    return f"{card.rstrip()}\n\n{_render_section(release)}\n" if release else card


def _render_section(release: Release | None) -> str:
    if not release:
        return f"{BEGIN_MARKER}\n{END_MARKER}"
    # The notes must not be able to forge a marker.
    body = sanitize_blocks(release.notes.replace("<!-- tt-model", "&lt;!-- tt-model"))
    blocks = [
        BEGIN_MARKER,
        "## Release notes",
        f"Release {format_code(release.tag)} was published on {release.date[:10]}.",
        body,
    ]
    return "\n\n".join(filter(None, [*blocks, END_MARKER]))
