"""The card's section of results. It is between two markers, so that it can be updated in an edited card."""

from collections.abc import Iterator
from typing import Any

from ttmodel.cards import result_tables as tables
from ttmodel.cards.result_markdown import escape_markdown, render_result_table
from ttmodel.manifest.kinds import KINDS
from ttmodel.manifest.measurements import EvaluatedResult, get_profile_results, has_measured_speed
from ttmodel.manifest.model import Manifest

PERFORMANCE_TITLE = "Expected performance"
RESULTS_TITLE = "Measured results"
NOT_STATED = "_The author has not stated this._"
SEE_RESULTS = "See the [measured results](#measured-results)."
STARTUP_CAPTION = (
    "A start runs from the container's start until the server is ready. A cold start is the profile's first, and a warm"
    " one reuses its compile cache. The KV cache is as the server's log reported it."
)
BEGIN_MARKER = "<!-- tt-model writes from here -->"
END_MARKER = "<!-- tt-model writes up to here -->"


def can_have_results(manifest: Manifest) -> bool:
    """Return whether the package has results, or a server that `bench` and `qualify` can measure."""
    extensions = manifest.extensions
    return bool(extensions.measurements or extensions.examples or KINDS[manifest.kind].serves_openai)


def render_results_section(manifest: Manifest) -> str:
    """Return the section with its markers, or an empty string if the package cannot have results."""
    if not can_have_results(manifest):
        return ""
    return "\n\n".join([BEGIN_MARKER, *_render_blocks(manifest), END_MARKER])


def get_default_performance_text(manifest: Manifest) -> str:
    """Return the text of the performance section for a card whose author wrote none."""
    return SEE_RESULTS if has_measured_speed(manifest) else NOT_STATED


def get_reference_scores(manifest: Manifest) -> list[dict[str, Any]]:
    """Return the valid entries of the card's `reference_scores`, which the manifest's schema does not validate."""
    card = manifest.document["container"].get("card") or {}
    scores = card.get("reference_scores")
    if not isinstance(scores, list):
        return []
    return list(filter(_is_valid_score, scores))


def _is_valid_score(score: object) -> bool:
    return (
        isinstance(score, dict)
        and all(isinstance(score.get(key), str) for key in ("task", "metric", "source"))
        and type(score.get("value")) in (int, float)
        and abs(score["value"]) < 1e300
    )


def update_results_section(card: str, manifest: Manifest) -> str:
    """Return `card` with the results of `manifest`. The section is appended if it is missing and there are results."""
    heading = f"## {PERFORMANCE_TITLE}\n\n"
    for default_text in (NOT_STATED, SEE_RESULTS):
        card = card.replace(heading + default_text, heading + get_default_performance_text(manifest))
    before, marker, rest = card.rpartition(BEGIN_MARKER)
    if marker and END_MARKER in rest:
        return before + render_results_section(manifest) + rest.partition(END_MARKER)[2]
    if not manifest.extensions.measurements:
        return card
    return f"{card.rstrip()}\n\n## {RESULTS_TITLE}\n\n{render_results_section(manifest)}\n"


def _render_blocks(manifest: Manifest) -> Iterator[str]:
    profiles = get_profile_results(manifest)
    if not any(results.qualify or results.bench for results in profiles):
        yield "No profile has been measured with `tt-model bench` or checked with `tt-model qualify`."
        return
    yield (
        "The author reports these results from `tt-model qualify` and `tt-model bench`. Run those commands to repeat"
        " them. A result is stale once the image, the weights or its profile has changed."
    )
    yield render_result_table(tables.build_overview_table(profiles))
    startup_table = tables.build_startup_table(profiles)
    if startup_table:
        yield from ("### Start and capacity", render_result_table(startup_table), STARTUP_CAPTION)
    for results in profiles:
        if results.qualify:
            yield from (f"### Checks of {escape_markdown(results.profile)}", _render_origin(results.qualify))
            yield from _render_checks(results.qualify, manifest)
        if results.bench:
            yield from (f"### Speed of {escape_markdown(results.profile)}", _render_origin(results.bench))
            yield from _render_speed(results.bench)
    yield from dict.fromkeys(tables.get_method_text(results.bench.result) for results in profiles if results.bench)


def _render_origin(evaluated: EvaluatedResult) -> str:
    links = ", ".join(
        f"[{escape_markdown(file.path.rpartition('/')[2])}]({file.path})" for file in evaluated.measurement.files
    )
    origin = escape_markdown(tables.describe_origin(evaluated))
    if evaluated.stale_reasons:
        origin = f"**{origin}**"
    return f"{origin} Evidence: {links}." if links else origin


def _render_checks(evaluated: EvaluatedResult, manifest: Manifest) -> Iterator[str]:
    yield render_result_table(tables.build_checks_table(evaluated.result["checks"]))
    yield from map(escape_markdown, tables.describe_not_required_checks(evaluated.result))
    scores = evaluated.result["scores"]
    if scores and scores["tasks"]:
        yield escape_markdown(tables.format_scores_caption(scores))
        yield render_result_table(tables.build_scores_table(scores["tasks"], get_reference_scores(manifest)))


def _render_speed(evaluated: EvaluatedResult) -> Iterator[str]:
    for file in evaluated.measurement.files:
        if file.path.endswith("/chart.svg") and not evaluated.stale_reasons:
            yield f"![Throughput against latency]({file.path})"
    yield render_result_table(tables.build_latency_table(evaluated.result["rows"]))
    yield from map(escape_markdown, tables.iter_remarks(evaluated.result))
    comparison = evaluated.result["comparison"]
    if comparison:
        yield escape_markdown(tables.format_changes_caption(comparison))
        if comparison["changes"]:
            yield render_result_table(tables.build_changes_table(comparison))
