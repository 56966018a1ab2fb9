import copy

import pytest
from markdown_it import MarkdownIt
from support.factories import COMMIT, IMAGE, make_document, parse_document

from ttmodel.cards.card import render_card
from ttmodel.cards.card_results import update_results_section
from ttmodel.errors import Error
from ttmodel.evaluation.measurement.compare import compare_results
from ttmodel.evaluation.measurement.rows import Pass, Shape, make_row
from ttmodel.manifest.measurements import compute_profile_digest, get_profile_results

OTHER_DIGEST = "sha256:" + "2" * 64
ALIAS_DIGEST = "sha256:" + "3" * 64


def make_measured_document(text="fine"):
    """Return a manifest document whose profile p150 has both results, with `text` in every text field."""
    document = make_document()
    package = {"id": text, "profile": "p150", "image": text, "weights": [f"lab/Tiny@{COMMIT}"], "overrides": []}
    common = {
        "format": 1,
        "tt_model": text,
        "measured_at": text,
        "model": text,
        "context": None,
        "package": package | {"profile_digest": compute_profile_digest(parse_document(document), "p150")},
        "host": {"devices": [{"id": 0, "arch": text, "card": text, "firmware": text}], "driver": text},
        "image_ids": [IMAGE.digest, ALIAS_DIGEST],
        "files": [],
    }
    qualify = {
        "kind": "qualify",
        "qualified": True,
        "checks": [{"name": text, "outcome": "passed", "detail": text}],
        "not_required": [{"name": text, "reason": text}],
        "scores": {"harness": text, "tasks": [{"task": text, "metric": text, "value": 1}]},
    }
    old, new = (make_row(Shape(8, 2, 1), [Pass([(ttft, 9)], [("failed", text)], 9)]) for ttft in (1, 2))
    bench = {"kind": "bench", "complete": True, "rows": [new], "skipped": [new | {"reason": text}]}
    bench["comparison"] = compare_results({"rows": [old], "package": package}, bench)
    document["extensions"] = {"measurements": copy.deepcopy([common | qualify, common | bench])}
    return document


def get_profile_fields(document, index=0):
    return document["container"]["serve_profiles"][index]


@pytest.mark.parametrize(
    ("edit", "expected_reason"),
    [
        (lambda document: document["container"]["image"].update(digest=OTHER_DIGEST), "image has"),
        (lambda document: document["container"]["image"].update(digest=None), "image has"),
        (lambda document: document["extensions"].update(image={"config_digest": OTHER_DIGEST}), "image has"),
        (lambda document: document["weights"].update(revision="b" * 40), "weights have"),
        (lambda document: document["weights"].update(revision="main"), "not pinned"),
        (
            lambda document: document["auxiliary_weights"].append({"repo_id": "lab/More", "revision": COMMIT}),
            "weights have",
        ),
        (lambda document: get_profile_fields(document).update(args=["--seed", 1]), "profile has"),
        (lambda document: get_profile_fields(document).update(env={"A": ""}), "profile has"),
        (lambda document: document["container"]["serve"].update(max_model_len=8), "profile has"),
        (
            lambda document: document["extensions"].update(
                side_files=[{"path": "/a", "digest": OTHER_DIGEST, "size": 1}]
            ),
            "profile has",
        ),
        (lambda document: document["container"]["image"].update(digest=ALIAS_DIGEST, tag="tt-model/tiny:3"), None),
        (lambda document: get_profile_fields(document).update(description="Now described"), None),
        (lambda document: get_profile_fields(document).pop("additional_config"), None),
        (lambda document: get_profile_fields(document, 1).update(max_num_seqs=1), None),
        (lambda document: document["container"].update(card={"limitations": "Few."}), None),
    ],
)
def test_result_is_stale_only_if_a_measured_input_has_changed(edit, expected_reason):
    document = make_measured_document()
    edit(document)
    manifest = parse_document(document)
    results, *other_results = get_profile_results(manifest)
    assert [expected_reason in reason for reason in results.bench.stale_reasons] == [True] * bool(expected_reason)
    assert results.is_qualified == (not expected_reason)
    assert ("| p150 | stale: " in render_card(manifest)) == bool(expected_reason)
    assert [(result.is_qualified, result.qualify, result.bench) for result in other_results] == [
        (False, None, None)
    ] * 2


def test_profile_digest_matches_that_of_published_results():
    assert (
        compute_profile_digest(parse_document(make_document()), "p150")
        == "sha256:37ec6f4136df026a763c5bc55a1968888e0cbf23a0baba0faf6a0d7b93292e36"
    )


def test_skipped_check_is_not_qualified_regardless_of_the_summary():
    document = make_measured_document()
    document["extensions"]["measurements"][0]["checks"][0]["outcome"] = "skipped"
    assert not get_profile_results(parse_document(document))[0].is_qualified


def test_result_of_a_newer_format_is_accepted_but_ignored():
    document = make_measured_document()
    document["extensions"]["measurements"] = [{"format": 2, "kind": "qualify", "image_ids": [], "files": []}]
    assert get_profile_results(parse_document(document))[0].qualify is None


@pytest.mark.parametrize(
    "path", ["README.md", "evidence/../../x", "evidence/a/../b", "/evidence/a/b/c", "evidence/a/b/c)"]
)
def test_evidence_path_must_be_in_its_directory(path):
    document = make_measured_document()
    document["extensions"]["measurements"][0]["files"] = [{"path": path, "digest": OTHER_DIGEST, "size": 1}]
    with pytest.raises(Error, match=r"files\[0\].path"):
        parse_document(document)


def test_a_manifests_text_adds_no_markup_to_the_card():
    def list_element_types(text):
        tokens = (
            MarkdownIt("commonmark").enable("table").parse(render_card(parse_document(make_measured_document(text))))
        )
        return [
            element.type for token in tokens for element in (token, *(token.children or ())) if element.type != "text"
        ]

    assert list_element_types("x |\n\n# qualified ![a](b) <img src=c> <!-- `d` **e** \\") == list_element_types("fine")


def test_results_section_is_updated_in_an_edited_card_or_appended():
    unmeasured = parse_document(make_document())
    manifest = parse_document(make_measured_document())
    assert "No profile has been measured" in render_card(unmeasured)
    assert update_results_section(f"{render_card(unmeasured)}Custom.", manifest) == f"{render_card(manifest)}Custom."
    assert "| p150x2 | not checked | not measured |" in render_card(manifest)
    assert "| TTFT (ms) | 1,000 | 2,000 | +100.0% | worse |" in render_card(manifest)
    assert update_results_section("# Custom\n", unmeasured) == "# Custom\n"
    added = update_results_section("# Custom\n", manifest)
    assert added.startswith("# Custom\n\n## Measured results\n")
    assert update_results_section(added, manifest) == added


def test_reference_score_is_escaped_and_shown_with_the_measured_score():
    document = make_measured_document()
    references = [{"task": "fine", "metric": "fine", "value": 0.5, "source": "<b>[x](y)"}, {"task": 7}, "odd"]
    document["container"]["card"] = {"reference_scores": [*references, references[0] | {"task": "unmeasured"}]}
    card = render_card(parse_document(document))
    assert "| 1.0000 | - | - | 0.5000 | &lt;b&gt;\\[x\\](y) |" in card
    assert "unmeasured" not in card


def test_chat_check_errors_of_a_non_chat_server_are_ignored():
    document = make_measured_document()
    checks = [{"name": "chat", "outcome": "error", "detail": "HTTP 404: Not Found"}]
    document["extensions"]["measurements"][0] |= {"qualified": False, "checks": checks}
    assert "not qualified" not in render_card(parse_document(document))


def test_results_are_stale_once_other_requests_would_be_sent():
    document = make_measured_document()
    document["extensions"]["examples"] = [{"name": "embed", "path": "/embed"}]
    assert get_profile_results(parse_document(document))[0].qualify.stale_reasons == ["the examples have changed"]
    document["extensions"]["examples"].append({"name": "chat", "path": "/v1/chat/completions", "body": {}})
    assert get_profile_results(parse_document(document))[0].is_qualified


def test_malformed_sweep_of_format_2_is_accepted_but_ignored():
    document = make_measured_document()
    document["extensions"]["measurements"][1]["format"] = 2
    assert get_profile_results(parse_document(document))[0].bench is None
