import copy
import json
import random
import re
import shlex

import pytest
import yaml
from markdown_it import MarkdownIt
from support import factories

from ttmodel.cards.card import find_missing_catalog_fields, render_card
from ttmodel.cards.card_results import BEGIN_MARKER, END_MARKER
from ttmodel.cards.markdown import sanitize_blocks

MARKDOWN = MarkdownIt("commonmark").enable("table")
SHA = "0123456789" * 4
TEXT_FIELDS = ("description", "attribution", "intended_use", "out_of_scope_use", "prerequisites", "quickstart", "usage")
TEXT_FIELDS += ("performance", "limitations", "risks", "licensing", "related", "architecture", "status")


def render_card_parts(card=None, built=None, kind="vllm-plugin", repo=None, edit=lambda _: None):
    """Return the parsed front matter and the body of the card."""
    document = factories.make_document(kind)
    document["container"]["card"] = card
    document["container"]["built"] |= built or {}
    edit(document)
    head, _, body = render_card(factories.parse_document(document), repo).removeprefix("---\n").partition("\n---\n")
    return yaml.safe_load(head), body


def list_headings(body):
    tokens = MARKDOWN.parse(body)
    return [
        tokens[index + 1].content for index, token in enumerate(tokens) if token.markup == "##" and token.nesting == 1
    ]


def test_the_base_models_always_include_the_weights():
    assert render_card_parts({"base_model": ["lab/Parent"]})[0]["base_model"] == ["lab/Parent", "lab/Tiny"]
    assert render_card_parts({"base_model": ["lab/tiny"]})[0]["base_model"] == ["lab/tiny"]


@pytest.mark.parametrize(("image", "is_shown"), [("ghcr.io/acme/llama:b1", True), ("registry.corp/llama:b1", False)])
def test_a_plain_model_card_shows_its_origin_and_no_build(image, is_shown):
    def edit_document(document):
        document["container"]["built"] = {"repo": "lab/Tiny"}
        plain = {"model": "lab/Tiny", "image": image, "quantisation": "Q8_0", "remote_code": True}
        document["extensions"] = {"plain": plain}

    front_matter, body = render_card_parts(kind="llama-cpp", repo="acme/copy", edit=edit_document)
    assert (front_matter["base_model"], front_matter["pipeline_tag"]) == (["lab/Tiny"], "text-generation")
    assert "tt-model serve acme/copy -- --trust-remote-code" in body
    assert "`Q8_0`" in body
    assert "Packaged with" not in body
    assert "| Built |" not in body
    assert (image in body) == is_shown


def test_a_full_card_has_every_section_in_order():
    def edit_document(document):
        document["container"]["serve"]["capabilities"] = {"tool_parser": "openai"}
        document["container"]["serve_profiles"][0]["args"] = ["--reasoning_parser", "deep"]
        document["container"]["serve_profiles"][2]["args"] = ["--served-model-name=tiny"]
        guards = [{"env": "FAST", "values": ["0"], "reason": "It hangs."}]
        document["extensions"] = {"guards": guards, "driver": {"min": "2.10"}, "image": {"size": 2_100_000_000}}

    license_info = {"id": "other", "name": "Tiny Terms (1.0)", "link": "https://example.org/terms"}
    front_matter, body = render_card_parts(
        {key: f"Our {key}." for key in TEXT_FIELDS} | {"license": license_info}, edit=edit_document
    )
    assert front_matter == {
        "tags": ["blackhole", "p150", "p150x2", "p150x4", "tt-model-cache", "tt-model-container", "vllm-plugin"],
        "license": "other",
        "license_name": "tiny-terms-1.0",
        "license_link": "https://example.org/terms",
        "pipeline_tag": "text-generation",
        "base_model": ["lab/Tiny"],
    }
    assert ", ".join(list_headings(body)) == (
        "At a glance, Intended use, Prerequisites, Quickstart, Example requests, Serving profiles, Launch flags, "
        "Capabilities, Expected performance, "
        "Measured results, Limitations, What not to do, Risks, Licensing, Related packages, Feedback, Provenance"
    )
    for expected in (
        *(f"Our {key}." for key in TEXT_FIELDS),
        "# tiny on Tenstorrent p150, p150x2 or p150x4\n\n> Our attribution.",
        "| 2.1 GB to download | [Tiny Terms (1.0)](https://example.org/terms) |",
        "- Driver: 2.10 or later",
        "| `p150x4` (default) | p150x4 | P150x4 | 4,096 | 32 |",
        "`model` is `tiny`",
        "parser `openai`:",
        "parser `deep` (in `p150`).",
        "| `FAST` | `0` | It hangs. |",
    ):
        assert expected in body


def test_a_server_of_another_kind_claims_no_openai_api():
    front_matter, body = render_card_parts(kind="http-server")
    assert "pipeline_tag" not in front_matter
    assert "OpenAI" not in body
    assert body.count("The author has not stated this") == 2


def test_the_commands_use_the_target_repo():
    card = {"quickstart": "Run `tt-model serve acme/tiny --follow`."}
    body = render_card_parts(card, repo="mirror/tiny")[1]
    assert "acme/tiny" not in body
    assert "mirror/tiny --follow" in body
    assert "mirror/tiny/discussions" in body
    body = render_card_parts(card, repo="oci://ghcr.io/acme/tiny:1")[1]
    assert "tt-model serve oci://ghcr.io/acme/tiny:1\n" in body
    assert "Feedback" not in body
    assert "`tt serve" not in body


def test_front_matter_contains_only_values_that_the_hub_accepts():
    card = {"license": {"id": "other", "name": "条款", "link": "see below"}, "base_model": ["no id", 7]}
    assert render_card_parts(card, repo="lab/Tiny")[0].keys() == {"tags", "license", "pipeline_tag"}
    assert "license_link" not in render_card_parts({"license": {"id": "MIT", "link": "https://example.org"}})[0]


@pytest.mark.parametrize(
    ("source", "expected_text"),
    [
        ({"mode": "git", "remote": "https://me:secret@github.com/a/b.git"}, f"(https://github.com/a/b/commit/{SHA})"),
        ({"mode": "local", "remote": "git@github.com:a/b.git", "pushed": True, "dirty": True}, "), with uncommitted"),
        ({"repo": "https://git.example.org/a/b", "path": "/home/me/b"}, f"| `{SHA}` |"),
        ({"mode": "local", "remote": "https://github.com/a/b", "pushed": False}, "not known to be public"),
        ({"mode": "local", "remote": "https://github.com/a/b"}, "not known to be public"),
        ({"path": "/home/me/b", "dirty": True}, "not known to be public, with uncommitted changes"),
        ({"repo": "/home/me/b"}, "not known to be public"),
        ({"wheel": "/home/me/vllm-1-py3-none-any.whl"}, "| `vllm-1-py3-none-any.whl`, a wheel"),
    ],
)
def test_provenance_shows_public_commits_and_nothing_local(source, expected_text):
    body = render_card_parts(built={"tt_metal": None, "vllm": {"sha": SHA, **source}})[1]
    assert expected_text in body
    assert "/home" not in body
    assert "secret" not in body
    assert (SHA[:12] in body) == ("public" not in expected_text and "wheel" not in expected_text)


@pytest.mark.parametrize("value", [None, 7, "x", ["x"], {"id": 7, "name": [], "sha": 7, "wheel": {}}, [{}]], ids=str)
def test_fields_without_a_schema_accept_any_value(value):
    card = dict.fromkeys((*TEXT_FIELDS, "license", "base_model", "pipeline_tag"), value)
    built = dict.fromkeys(
        ("tt_metal", "vllm", "plugin", "base_image", "extra_code", "code_sha256", "created_at"), value
    )
    front_matter, body = render_card_parts(card, built)
    assert front_matter["base_model"] == ["lab/Tiny"]
    assert list_headings(body)[-1] == "Provenance"


def test_a_minimal_manifest_renders():
    def edit_document(document):
        document.update(
            weights=None, container={key: document["container"][key] for key in ("image", "kind", "runtime")}
        )

    front_matter, body = render_card_parts(kind="http-server", edit=edit_document)
    assert front_matter.keys() == {"tags"}
    assert "tt-model serve tiny\n" in body


def test_no_text_breaks_a_table_a_later_section_or_the_front_matter():
    pieces = ["|", "\\", "\\|", "\n", "\n\n", "\r", "\u2028", "`", "\n```", "\n~~~~", "\n---\n", "<!--", "\n<!--", "\0"]
    pieces += ["\n<pre>", "<details>", "\n<div", '<a href="', "</td>", "\n<?", "<![", "\n- ", "\n> ", "\t", "x", ": "]
    rng = random.Random(1)
    base = factories.make_document()

    def generate_text():
        return "".join(rng.choices(pieces, k=6)) + "x"

    for _ in range(40):
        document = copy.deepcopy(base)
        license_info = {"id": "other", "name": generate_text(), "link": generate_text()}
        document["container"]["card"] = {key: generate_text() for key in (*TEXT_FIELDS, "pipeline_tag")} | {
            "license": license_info
        }
        for profile in document["container"]["serve_profiles"]:
            profile["description"] = generate_text()
        _, head, body = render_card(factories.parse_document(document)).split("---\n", 2)
        assert yaml.safe_load(head)["base_model"] == ["lab/Tiny"]
        page = MARKDOWN.render(body)
        assert len(list_headings(body)) == 15
        assert not re.search(r"<!--|<details|<div\b", page.replace(BEGIN_MARKER, "", 1).replace(END_MARKER, "", 1))
        profiles = page.partition("<h2>Serving profiles</h2>")[2].partition("</table>")[0]
        assert profiles.count("<td>") == 18
        assert profiles.count("x</td>\n</tr>") == 3


@pytest.mark.parametrize(
    "text",
    [
        "| a | b |\n|---|---|\n| 1<br>2 | `<x>` |",
        "<details><summary>More</summary>\n\n```sh\necho '<div>' <!--\n```\n\n</details>",
        "Pass <your-token> to <https://example.org>. <!-- a note -->",
    ],
)
def test_valid_markdown_is_unchanged(text):
    assert sanitize_blocks(text) == text


def test_an_open_fence_is_closed_and_an_open_element_is_escaped():
    assert sanitize_blocks("````sh\na <b>") == "````sh\na <b>\n````"
    assert sanitize_blocks("<details>\n\n```\n<b>\n```") == "&lt;details>\n\n```\n<b>\n```"


def test_the_catalog_needs_performance_and_limitations():
    def find_missing_fields(card):
        document = factories.make_document()
        document["container"]["card"] = card
        return find_missing_catalog_fields(factories.parse_document(document))

    assert (
        find_missing_fields(None)
        == find_missing_fields({"performance": " \n", "limitations": 7})
        == ["card.performance", "card.limitations"]
    )
    assert find_missing_fields({"performance": "Fast.", "limitations": "Few."}) == []


def test_an_example_is_a_command_that_sends_its_body_unchanged():
    body = {"input": factories.SPECIAL_CHARACTER_TEXT + "\n```\n## Heading"}
    examples = [{"name": "embed", "path": "/embed?a=[1]&b", "body": body, "expect": "`<b>"}]
    text = render_card_parts(
        kind="http-server", edit=lambda document: document.update(extensions={"examples": examples})
    )[1]
    (command,) = (token.content for token in MARKDOWN.parse(text) if token.content.startswith("curl"))
    arguments = shlex.split(command)
    assert arguments[1:3] == ["--globoff", "http://127.0.0.1:20000/embed?a=[1]&b"]
    assert json.loads(arguments[-1]) == body
    assert "chat/completions" not in text
    assert "Heading" not in list_headings(text)


def test_the_card_shows_launch_commands_without_secrets_and_the_weights_size():
    def edit_document(document):
        document["container"]["serve"] |= {"env": {"FAST": "a b", "MY_TOKEN": "hush"}, "args": ["--api-key", "hush"]}

    body = render_card_parts(built={"weights_size": 13_000_000_000}, edit=edit_document)[1]
    assert "With `p150x2`:\n\n```sh\nFAST='a b' \\\n  vllm serve lab/Tiny \\\n" in body
    assert "hush" not in body
    assert "  --max-num-seqs 16 \\\n" in body
    assert "| 13.0 GB |" in body


@pytest.mark.parametrize(
    ("kind", "version", "expects_warning"), [("http-server", 2, True), ("vllm", 2, False), ("http-server", 1, False)]
)
def test_the_card_warns_if_upstream_cannot_serve_a_tenstorrent_package(kind, version, expects_warning):
    extensions = {"version": version, **({"health": "/ready"} if version == 2 else {})}
    body = render_card_parts(kind=kind, edit=lambda document: document.update(extensions=extensions))[1]
    assert ("cannot serve" in body) == expects_warning
    assert ("`/ready` responds with 200" in body) == (version == 2)
    assert ("`tt serve" in body) == (version == 1)
