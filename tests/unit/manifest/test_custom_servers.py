import json

import pytest
from support import factories
from support.manifests import make_http_server_edit

from ttmodel.errors import Error
from ttmodel.launch.overrides import Overrides, check_guards
from ttmodel.manifest.extensions_version import get_required_version
from ttmodel.manifest.reader import load_stored_manifest

WITH_WEIGHTS = {"command": ["serve", "--port={port}", "{weights}/model.onnx"]}
GUARD = {"flag": "--parser", "except": ["harmony*"], "reason": "Others garble the text."}
WEIGHTS_DIRECTORY = f"/hf/hub/models--lab--Tiny/snapshots/{factories.COMMIT}"


def make_server_document(*args, **options):
    document = factories.make_document("http-server")
    make_http_server_edit(*args, **options)(document)
    return document


@pytest.mark.parametrize(
    ("document", "version"),
    [
        (make_server_document(), 1),
        (make_server_document(examples=[{"name": "one", "path": "/"}]), 1),
        (make_server_document(port=80), 2),
        (make_server_document(health="/"), 2),
        (make_server_document(WITH_WEIGHTS), 2),
        (make_server_document(guards=[GUARD]), 2),
    ],
)
def test_only_launch_changing_fields_require_version_2(document, version):
    assert get_required_version(document) == version


@pytest.mark.parametrize(
    "path", ["", "ready", "//localhost/", "@localhost/", ":81/", "/\\localhost", "/a b", "/a\n", 1]
)
def test_a_path_starts_with_one_slash_and_stays_on_the_server(path):
    with pytest.raises(Error, match=r"extensions\.health"):
        factories.parse_document(make_server_document(health=path))
    with pytest.raises(Error, match=r"examples\[0\]\.path"):
        factories.parse_document(make_server_document(examples=[{"name": "one", "path": path}]))


def test_contradictory_fields_are_reported():
    with pytest.raises(Error, match="`one` is used twice"):
        factories.parse_document(make_server_document(examples=[{"name": "one", "path": "/"}] * 2))
    with pytest.raises(Error, match="has no `weights`"):
        factories.parse_document(make_server_document(WITH_WEIGHTS, weights=False))


def test_example_method_and_chat_flag_follow_body_and_path():
    example_fields = [
        {"name": "list", "path": "/v1/models"},
        {"name": "empty", "path": "/run", "body": {}},
        {"name": "talk", "path": "/v1/chat/completions?x=1", "body": {"messages": []}},
    ]
    examples = factories.parse_document(make_server_document(examples=example_fields)).extensions.examples
    assert [(example.method, example.is_chat) for example in examples] == [
        ("GET", False),
        ("POST", False),
        ("POST", True),
    ]


def test_version_2_fills_in_the_fixed_port_and_the_weights():
    workload = factories.build_workload(make_server_document(WITH_WEIGHTS, port=81))
    assert workload.get_server_command(20000) == ("serve", "--port=81", f"{WEIGHTS_DIRECTORY}/model.onnx")


def test_a_stored_manifest_of_version_1_keeps_its_meaning():
    document = make_server_document(WITH_WEIGHTS, version=1, port=81, health="/ready")
    workload = factories.build_workload(document)
    assert workload.get_server_command(20000) == ("serve", "--port=20000", "{weights}/model.onnx")
    assert workload.readiness_probe.path == "/health"
    document["extensions"] |= {"port": "any", "health": [], "examples": [3, {"name": "one", "path": "@localhost"}]}
    extensions = load_stored_manifest(json.dumps(document).encode()).extensions
    assert (extensions.port, extensions.health, extensions.examples) == (None, None, ())


@pytest.mark.parametrize("kind", ["vllm", "vllm-plugin", "vllm-fork", "llama-cpp", "tt-dit-server", "http-server"])
def test_every_kind_receives_the_weights_directory(kind):
    assert factories.build_workload(factories.make_document(kind)).env["TT_MODEL_WEIGHTS_DIR"] == WEIGHTS_DIRECTORY


def test_guard_allows_its_exceptions_and_lists_them():
    guards = factories.parse_document(make_server_document(guards=[GUARD])).extensions.guards
    check_guards(guards, Overrides(("--parser", "harmony2")))
    with pytest.raises(Error, match="garble") as exc_info:
        check_guards(guards, Overrides(("--parser", "harmony", "--parser=other")))
    assert "allows harmony*" in exc_info.value.fix
