"""Every table fits a terminal of 80 columns, and breaks no word or id."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.fake_server import RESPONSE_TEXT
from support.model_server import AS_VLLM

from ttmodel.cli import layout

DESCRIPTION = "A well-tested profile for long-context work, with tool-calling and reasoning, on a single-host system."


@pytest.fixture
def long_text_options(cli):
    """The options for a package with a long id and long descriptions."""

    def add_descriptions(manifest):
        for profile in manifest["container"]["serve_profiles"]:
            profile["description"] = DESCRIPTION

    return {"id": f"a-longer-organisation/{cli.name}-0123456789-70b-instruct", "edit": add_descriptions}


def has_tokens(output, *tokens):
    return set(tokens) <= set(output.split())


@pytest.mark.smoke
def test_the_tables_of_packages_fit(cli, capture_screen, long_text_options):
    long_id = cli.publish(**long_text_options).id
    assert has_tokens(capture_screen("search"), long_id, "public")
    assert has_tokens(capture_screen("pull", long_id, "--with-weights", "--dry-run"), cli.weights.id, "NEEDED")
    assert has_tokens(capture_screen("profiles", long_id), *DESCRIPTION.split(), "p150x4")
    cli.run("pull", long_id, "--with-weights")
    assert has_tokens(capture_screen("list"), long_id, "blackhole", "installed")
    assert has_tokens(capture_screen("info"), long_id, *DESCRIPTION.split())
    _, row = cli.run("list", env={"COLUMNS": 80}).out.splitlines()
    assert row.startswith(long_id)
    assert row.endswith("installed")


def test_the_tables_of_servers_fit_and_their_commands_can_be_pasted(cli, capture_screen, long_text_options):
    long_id = cli.publish(**long_text_options).id
    summary = capture_screen("serve", long_id, "--served-model-name", long_id)
    endpoint = cli.get_server_row(long_id)["endpoint"]
    assert has_tokens(capture_screen("ps"), long_id, "ready", endpoint)
    assert has_tokens(capture_screen("cache", "list"), long_id, "warm")
    assert has_tokens(capture_screen("doctor"), "engine", "FIRMWARE", "blackhole")
    stop_command, curl_command = re.search(r"Stop +(.*)Try it:(.*)", summary, re.DOTALL).groups()
    assert RESPONSE_TEXT in cli.run("-c", curl_command, program="sh").out
    assert cli.run("-c", stop_command, program="sh").out == f"Stopped {long_id}\n"


def test_the_tables_of_results_fit(cli, capture_screen, long_text_options):
    staged_directory = cli.stage(top=AS_VLLM, **long_text_options).directory
    cli.run("serve", staged_directory)
    output = capture_screen("bench", staged_directory, "--isl", "64,8000", "--osl", "4", "--users", "1,2")
    headings = [line for line in output.splitlines() if line.startswith("ISL  OSL  Users")]
    assert all(any(name in line for line in headings) for name in ("TTFT (ms)", "Out (tok/s total)", "E2EL (s) p50"))
    assert has_tokens(capture_screen("qualify", staged_directory, "--out", "evidence"), "host-restored", "qualified")
    assert "Out (tok/s total)" in capture_screen("info", staged_directory)


TOKENS = st.text("abc-/:.1", min_size=1, max_size=70)
CELLS = st.lists(TOKENS, min_size=1, max_size=5).map(" ".join)


@given(st.data(), st.integers(2, 8), st.integers(0, 1))
def test_any_table_fits_and_keeps_every_token(data, column_count, key_count):
    body = data.draw(st.lists(st.lists(CELLS, min_size=column_count, max_size=column_count), min_size=1, max_size=3))
    output = layout.format_table([[f"HEAD{number}" for number in range(column_count)], *body], 80, key_count)
    assert max(map(len, output.splitlines())) <= 80
    assert has_tokens(output, *(token for row in body for cell in row if cell != "-" for token in cell.split()))


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (["a-long/package-id", "ok", "idle"], "ID\n  STATE  NOTE\na-long/package-id\n  ok     idle"),
        (["0", "ok", "used by a-long-container"], "ID  STATE\n  NOTE\n0   ok\n  used by\n  a-long-container"),
        (["0", "a-rather-long-state", "-"], "ID     0\nSTATE\n  a-rather-long-state"),
    ],
)
def test_overflowing_column_determines_the_layout(row, expected):
    assert layout.format_table([["ID", "STATE", "NOTE"], row], 22) == expected


def test_wide_numeric_table_repeats_its_key_columns():
    rows = [["ISL", "First figure", "Second figure"], ["128", "1.5", "20"], ["4,096", "1,000.0", "3"]]
    assert layout.format_table(rows, 25, key_column_count=1).splitlines() == [
        "  ISL  First figure",
        "  128           1.5",
        "4,096       1,000.0",
        "",
        "  ISL  Second figure",
        "  128             20",
        "4,096              3",
    ]
