"""Attachments for a release that is older than `main`."""

import pytest
from support.distribution import allow_push, generate_key, read_hub_files
from support.pulls import make_pin_edit

PINS_FILE = "tt-model-pins.json"


@pytest.mark.smoke
def test_a_file_that_only_main_has_is_also_committed_to_the_tag(cli):
    """Both versions have the same manifest, so signing either one adds the same pins."""
    allow_push(cli)
    key = generate_key(cli, "author")
    staged_directory = cli.stage(edit=make_pin_edit("main")).directory
    cli.run("push", staged_directory, "--tag", "1.0")
    (staged_directory / "README.md").write_text("# A later card\n")
    cli.run("push", staged_directory, "--tag", "1.1", "--sign", key.private)
    assert PINS_FILE not in read_hub_files(cli, revision="1.0")
    cli.run("pull", f"{cli.id}@1.0")
    cli.run("push", cli.id, "--tag", "1.0", "--sign", key.private)
    assert read_hub_files(cli, revision="1.0")[PINS_FILE] == read_hub_files(cli)[PINS_FILE]
