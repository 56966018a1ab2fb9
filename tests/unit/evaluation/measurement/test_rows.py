from pathlib import Path
from xml.etree import ElementTree

import pytest

from ttmodel.cards import result_tables
from ttmodel.evaluation.measurement.chart import BOTTOM, LEFT, RIGHT, TOP, render_chart
from ttmodel.evaluation.measurement.compare import compare_results
from ttmodel.evaluation.measurement.rows import Pass, Shape, get_row_shape, make_row
from ttmodel.evaluation.measurement.sweep import generate_shapes, get_default_request_count, get_skip_reason
from ttmodel.inference.replies import Reply

HEADING, *PUBLISHED = (
    line.split("\t")
    for line in Path(__file__).with_name("gpt-oss-120b-p150x4.tsv").read_text().splitlines()
    if not line.startswith("#")
)
PUBLISHED_VALUES = [[float(cell.replace(",", "")) for cell in line] for line in PUBLISHED]


def build_row(isl=128, osl=11, users=1, ttft_ms=100, tpot_ms=10, faults=()):
    e2el = (ttft_ms + tpot_ms * (osl - 1)) / 1000
    return make_row(Shape(int(isl), int(osl), int(users)), [Pass([(ttft_ms / 1000, e2el)] * int(users), faults, e2el)])


def test_the_default_sweep_matches_the_published_shapes_counts_and_headings():
    planned = [
        (shape.isl, shape.osl, shape.users, get_default_request_count(shape))
        for shape in generate_shapes((), (), (), 131072)
    ]
    assert planned == [tuple(line[:4]) for line in PUBLISHED_VALUES]
    assert len(planned) == 42
    assert result_tables.build_latency_table([build_row()])[0] == HEADING


@pytest.mark.parametrize("line", PUBLISHED_VALUES, ids=lambda line: f"{line[0]:.0f}-{line[2]:.0f}")
def test_published_prefill_decode_and_e2el_derive_from_ttft_and_tpot(line):
    """Published values are rounded, so the computed range must overlap the rounding interval."""
    isl, osl, users, _, ttft, prefill, tpot, decode, e2el, _ = line
    bounds = [build_row(isl, osl, users, ttft + sign * 0.5, tpot + sign * 0.05) for sign in (-1, 1)]
    for key, published, tolerance in (
        ("prefill_tok_s_u", prefill, 0.5),
        ("decode_tok_s_u", decode, 0.05),
        ("e2el_s", e2el, 0.005),
    ):
        low, high = sorted(bound[key] for bound in bounds)
        assert low - tolerance <= published <= high + tolerance, key


def test_only_a_row_that_exceeds_the_context_is_skipped():
    assert [bool(get_skip_reason(shape, 2048)) for shape in generate_shapes([2000], [48, 49], [999], 2048)] == [
        False,
        True,
    ]
    assert get_skip_reason(Shape(10**6, 1, 1), None) is None
    assert [(shape.isl, shape.osl) for shape in generate_shapes((), (), [1], 2048)] == [
        (128, 128),
        (1024, 256),
        (1792, 256),
    ]


def test_rates_come_from_the_mean_times_and_percentiles_are_interpolated():
    row = make_row(Shape(100, 3, 2), [Pass([(0.1, 0.3), (0.3, 0.9)], [("short", "few")], 2)])
    assert (row["ttft_ms"], row["tpot_ms"], row["e2el_s"]) == (200, 200, 0.6)
    assert (row["prefill_tok_s_u"], row["decode_tok_s_u"], row["output_tok_s"]) == (500, 5, 3)
    assert [row[f"p{rank}_ttft_ms"] for rank in (50, 95, 99)] == [200, 290, 298]
    assert (row["requests"], row["short"]) == (3, 1)


def test_passes_are_reduced_to_medians_and_one_token_has_no_tpot():
    row = make_row(Shape(8, 1, 1), [Pass([(ttft, ttft)], [], 1) for ttft in (0.1, 9, 0.2)])
    assert (row["ttft_ms"], row["tpot_ms"], row["decode_tok_s_u"], row["requests"]) == (200, None, None, 1)


@pytest.mark.parametrize(("tokens", "ttft"), [(2, 1), (1, 2)])
def test_an_empty_first_chunk_sets_ttft_unless_chunks_exceed_tokens(tokens, ttft):
    reply = Reply()
    reply.start(200, "text/event-stream", stream_requested=True)
    reply.receive(b': ping\n\ndata:{"choices": [{"text": ""}]}\n\ndata: {"choices": [{"te', 1)
    reply.receive(b'xt": "a"}]}\r\n\r\n', 2)
    reply.receive(b'data: {"choices": [], "usage": {"completion_tokens": %d}}\n\ndata: [DONE]' % tokens, 3)
    reply.finish(4)
    assert (reply.ttft, reply.e2el, reply.error) == (ttft, 2, None)


@pytest.mark.parametrize("event", [b"<html>", b"[]", b'{"choices": [7]}', b'{"choices": [{"text": 7}]}', b"[" * 10**5])
def test_an_invalid_stream_is_a_failed_request(event):
    reply = Reply()
    reply.start(200, "text/event-stream", stream_requested=True)
    reply.receive(b"data: " + event + b"\n", 1)
    assert "not the OpenAI API's" in reply.error


@pytest.mark.parametrize(
    ("users", "changes", "expected_changes"),
    [
        (1, {"ttft_ms": 104.9}, {}),
        (1, {"ttft_ms": 105}, {"ttft_ms": True}),
        (1, {"ttft_ms": 95}, {"ttft_ms": False}),
        (1, {"tpot_ms": 20}, {"decode_tok_s_u": True}),
        (4, {"tpot_ms": 20}, {"output_tok_s": True}),
        (4, {"tpot_ms": 5}, {"output_tok_s": False}),
        (4, {"faults": [("echoed", "")]}, {"faulty_percent": True}),
    ],
)
def test_a_comparison_lists_changes_of_five_percent_and_marks_regressions(users, changes, expected_changes):
    comparison = compare_results(
        {"rows": [build_row(users=users), build_row(isl=1)]},
        {"rows": [build_row(users=users, **changes)], "skipped": []},
    )
    assert {change["metric"]: change["regression"] for change in comparison["changes"]} == expected_changes
    assert comparison["rows"] == 1


def test_a_row_that_no_longer_fits_the_context_is_a_regression():
    changes = compare_results({"rows": [build_row()]}, {"rows": [], "skipped": [vars(get_row_shape(build_row()))]})[
        "changes"
    ]
    assert [(change["after"], change["regression"]) for change in changes] == [(None, True)] * 2


@pytest.mark.parametrize("count", [1, 6, 42])
def test_the_chart_has_a_point_for_each_row_inside_its_axes(count):
    rows = [build_row(*line[:3], line[4], line[6]) for line in PUBLISHED_VALUES[:count]]
    svg = ElementTree.fromstring(render_chart(rows, "a </text><script>&\x00"))
    points = [(float(circle.get("cx")), float(circle.get("cy"))) for circle in svg.findall("{*}circle")]
    assert len(points) == count
    assert not svg.findall("{*}script")
    assert all(LEFT < x < RIGHT and TOP < y < BOTTOM for x, y in points)
    assert points.index(min(points)) == 0
    assert points.index(min(points, key=lambda point: point[1])) == min(count - 1, 5)
