import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.factories import build_workload, make_document, parse_document

from ttmodel.errors import Error, UsageError
from ttmodel.manifest.reader import parse_manifest
from ttmodel.manifest.reference import parse_reference


def get_error_message(data):
    with pytest.raises(Error) as exc_info:
        parse_manifest(data if isinstance(data, bytes) else json.dumps(data).encode(), "The manifest")
    return str(exc_info.value)


def set_field(path, value, document=None):
    document = document or make_document()
    parent = document
    *parents, last = [int(key) if key.isdigit() else key for key in path.split(".")]
    for key in parents:
        parent = parent.setdefault(key, {}) if isinstance(parent, dict) else parent[key]
    parent[last] = value
    return document


@pytest.mark.parametrize("version", ["4", "5", "6", 6, None])
def test_other_schema_versions_are_rejected(version):
    assert "5.1" in get_error_message(set_field("schema_version", version))


@pytest.mark.parametrize(
    ("path", "value", "expected_message"),
    [
        ("name", "../up", "name: must be a name"),
        ("name", "tiny\n", "name: must be a name"),
        ("arch", "blackhol", "Did you mean `blackhole`?"),
        ("weights.repo_id", "lab/../x", "weights.repo_id"),
        ("weights.revision", "a/../../b", "weights.revision"),
        ("weights", None, "weights: is missing"),
        ("container.image", "text", "container.image: must be a map"),
        ("container.image.digest", "sha256:../x", "container.image.digest"),
        ("container.image.registry", "http://host/path", "container.image.registry"),
        ("container.built.repo", "../x", "container.built.repo"),
        ("container.kind", "cohost", "container.kind"),
        ("container.serve.max_num_seq", 1, "Did you mean `max_num_seqs`?"),
        ("container.serve.env", {"A=B": "c"}, "container.serve.env"),
        ("container.serve.env", {"A": 1}, "container.serve.env.A: must be text"),
        ("container.serve.args", ["a\0b"], "container.serve.args[0]"),
        ("container.serve_profiles.1.name", "p150", "`p150` is used twice"),
        ("container.serve_profiles.1.name", "a/b", "container.serve_profiles[1].name"),
        ("container.serve_profiles.0.hardware", "gaudi2", "is not blackhole hardware"),
        ("container.default_profile", "p150x3", "container.default_profile"),
        ("extensions.version", 3, "Upgrade tt-model"),
        ("extensions.persistent", ["/data/../etc"], "extensions.persistent[0]"),
        ("extensions.persistent", ["/dev/tenstorrent"], "extensions.persistent[0]"),
        ("extensions.persistent", ["/data", "/data"], "extensions.persistent[1]: /data is already used"),
        ("extensions.persistent", ["/cache"], "extensions.persistent[0]"),
    ],
)
def test_malformed_field_is_reported(path, value, expected_message):
    assert expected_message in get_error_message(set_field(path, value))


def test_all_problems_are_reported_together():
    message = get_error_message(set_field("arch", 1, set_field("name", "No")))
    assert "2 problems" in message
    assert "arch:" in message
    assert "name:" in message


@pytest.mark.parametrize(
    ("data", "expected_message"),
    [
        (b" " * 1_000_001, "larger than 1 MB"),
        (b"[" * 65 + b"]" * 65, "64 levels"),
        (b"[" * 900_000, "64 levels"),
        (b'{"a": 1,\n "b"}', "line 2"),
        (b'{"a": 1, "a": 2}', "appears twice"),
        (b'{"a": NaN}', "NaN"),
        (b'{"a": "\xff"}', "UTF-8"),
        (b'{"a": "\\ud800"}', "UTF-8"),
        (b"", "not valid JSON"),
        (b"[]", "must be a map"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_data_that_is_not_a_manifest_is_rejected(data, expected_message):
    assert expected_message in get_error_message(data)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_file_with_windows_encoding_and_line_endings_is_equivalent(encoding):
    document = make_document(env={"NOTE": "grüß " + "[" * 100})
    saved = json.dumps(document, indent=2, ensure_ascii=False).replace("\n", "\r\n").encode(encoding)
    assert parse_manifest(saved, "") == parse_document(document)


def test_minimal_manifest_may_omit_nulls_and_add_keys():
    manifest = parse_document(
        {
            "schema_version": "5.1",
            "name": "tiny",
            "tt_metal_version": "1",
            "arch": "wormhole_b0",
            "producer": {"tt_kernel_version": "1", "created_at": "now"},
            "weights": {"repo": "lab/tiny"},
            "container": {"image": {"tag": "x:1"}, "later": 1},
            "later": 1,
        }
    )
    assert (manifest.kind, manifest.weights.repo_id) == ("vllm-plugin", "lab/tiny")
    assert [(profile.name, profile.chips) for profile in manifest.profiles] == [("default", 1)]


def iter_field_paths(value, prefix=()):
    if isinstance(value, dict):
        members = value.items()
    elif isinstance(value, list):
        members = enumerate(value)
    else:
        return
    for key, member in members:
        yield ".".join(map(str, (*prefix, key)))
        yield from iter_field_paths(member, (*prefix, key))


ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.just(2.0) | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.sampled_from(["vllm-fork", "tt-dit-server", "http-server"]), st.data(), ANY_JSON)
def test_every_accepted_manifest_can_be_launched(kind, data, value):
    document = set_field(
        data.draw(st.sampled_from(list(iter_field_paths(make_document(kind))))), value, make_document(kind)
    )
    with suppress(Error):
        for profile in parse_document(document).profiles:
            workload = build_workload(document, profile.name)
            assert all(
                isinstance(argument, str) for argument in (*workload.get_server_command(1), *workload.env.values())
            )


@pytest.mark.parametrize("text", ["a/b/c", "../x", "a/..", "a/b@", "a/b@../c", "a b", "", "a--b/c"])
def test_reference_cannot_escape_its_directory(text):
    with pytest.raises(UsageError, match="is not a"):
        parse_reference(text)
