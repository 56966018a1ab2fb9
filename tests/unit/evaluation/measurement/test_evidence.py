import json

import pytest
from markdown_it import MarkdownIt

from ttmodel.cards.result_markdown import render_result_table
from ttmodel.errors import ConflictError, InvalidFileError, StorageError
from ttmodel.evaluation.measurement.evidence import check_output_directory
from ttmodel.evaluation.measurement.redaction import Redactor
from ttmodel.evaluation.measurement.scores import read_scores

GPU = "GPU-0f1e2d3c-4b5a-6978-8796-a5b4c3d2e1f0"


def test_each_value_gets_one_label_wherever_it_appears():
    redact = Redactor({"HOST": ["box7.lab.example", "box7"], "TOKEN": ["s3cret"], "DEVICE": ["40B0A4D0001"]})
    text = f"BOX7 box7.lab.example inbox7 {GPU} {GPU[:-1]}1 0x0040b0a4d0001 key=s3cret1 hf_{'a' * 34} 10.1.2.3:80"
    assert redact({"box7": [text, 7]})["box7"] == [
        "REDACTED_HOST_2 REDACTED_HOST_1 inbox7 REDACTED_DEVICE_2 REDACTED_DEVICE_3 0x00REDACTED_DEVICE_1"
        " key=REDACTED_TOKEN_11 REDACTED_TOKEN_2 REDACTED_ADDRESS_1:80",
        7,
    ]
    assert redact(f"{GPU.upper()} http://me:pw@proxy") == "REDACTED_DEVICE_2 http://REDACTED_TOKEN_3@proxy"
    plain = "firmware 19.15.0.0 at 127.0.0.1, vllm 0.10.1.1"
    assert redact(plain) == plain


@pytest.mark.parametrize(
    "text", ["a | b", "a\\| b\\", "![x](http://e.example/x) <img src=x> &amp;", "`a` *b* _c_ ~~d~~ e_f", "# a"]
)
def test_any_text_is_one_cell_of_plain_text(text):
    tokens = (
        MarkdownIt("commonmark")
        .enable(["table", "strikethrough"])
        .parse(render_result_table([["A", "B"], [text, "z\n\nz"]]))
    )
    cells = [[(child.type, child.content) for child in token.children] for token in tokens if token.type == "inline"]
    assert cells[2:] == [[("text", text)], [("text", "z z")]]


def test_evidence_replaces_only_evidence(tmp_path):
    check_output_directory(tmp_path / "new/directory")
    (tmp_path / "report.md").write_text("mine")
    for directory in (tmp_path, tmp_path / "report.md", tmp_path / "report.md/below"):
        with pytest.raises((ConflictError, StorageError)):
            check_output_directory(directory)
    (tmp_path / "checksums.sha256").touch()
    check_output_directory(tmp_path)


def test_harness_scores_are_read_and_a_group_replaces_its_subtasks(tmp_path):
    results = {
        "gsm8k": {"alias": "gsm8k", "exact_match,strict-match": 0.5, "exact_match_stderr,strict-match": "N/A"},
        "mmlu": {"acc,none": 0.8, "acc_stderr,none": 0.01, "f1,none": float("nan")},
        "mmlu_stem": {"alias": " - stem"},
        "mmlu_physics": {"acc,none": 0.7},
    }
    document = {
        "results": results,
        "group_subtasks": {"gsm8k": [], "mmlu": ["mmlu_stem"], "mmlu_stem": ["mmlu_physics"]},
        "n-samples": {"gsm8k": {"original": 1319, "effective": 50}, "mmlu_physics": {"original": 9, "effective": 9}},
        "config": {"model_args": "api_key=s3cret"},
    }
    path = tmp_path / "results.json"
    path.write_text(json.dumps(document))
    scores = read_scores(path)
    assert [tuple(task.values()) for task in scores["tasks"]] == [
        ("gsm8k", "exact_match (strict-match)", 0.5, None, 50, 1319),
        ("mmlu", "acc", 0.8, 0.01, 9, 9),
    ]
    assert "s3cret" not in json.dumps(scores)
    for invalid_text in ("", "[]", '{"results": {"a": 1}}', '{"results": {"a": {}}, "group_subtasks": {"a": ["a"]}}'):
        path.write_text(invalid_text)
        with pytest.raises(InvalidFileError, match="no scores"):
            read_scores(path)
