from ttmodel.cli import output
from ttmodel.cli.options import Json, Target
from ttmodel.cli.session import open_client
from ttmodel.utils.formatting import shorten_digest
lazy from ttmodel.packages.tags import TagInfo


def run_versions(target: Target = None, as_json: Json = False) -> None:
    """List a package's releases and other tags, newest first."""
    with open_client() as client:
        package_id, tags = client.services.tag_lister.list_tags(client.parse_target(target))
    empty_message = f"{package_id} has no releases. Its author can name one with `tt-model push --tag TAG`."
    output.print_list(tags, as_json, ("TAG", "REVISION", "DATE", "INSTALLED", "NOTES"), _format_row, empty_message)


def _format_row(tag: TagInfo) -> tuple[str | None, ...]:
    day = tag.date[:10] if tag.date else None
    summary = tag.notes.strip().partition("\n")[0] if tag.notes else None
    return tag.tag, shorten_digest(tag.revision), day, "yes" if tag.installed else "no", summary
