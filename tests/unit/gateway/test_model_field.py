import asyncio
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ttmodel.gateway.errors import GatewayHttpError
from ttmodel.gateway.model_field import find_model
from ttmodel.gateway.yield_timer import YieldTimer

JSON = "application/json"
FORM = 'multipart/form-data; boundary="cut"'
TEXT = st.text('"\\{}[]:, é\n', max_size=6) | st.sampled_from(["model", '"model": "decoy"'])
VALUES = st.recursive(TEXT | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=6)
MEMBERS = st.dictionaries(TEXT.filter(lambda key: key != "model"), VALUES, max_size=3)


def find_model_field(data, content_type):
    return asyncio.run(find_model(data, content_type, YieldTimer(asyncio.Lock())))


def rename_model(body, content_type=JSON):
    data = bytearray(body)
    field = find_model_field(data, content_type)
    assert field.requested == "chat"
    field.set("a much longer name")
    field.set("own")
    return data


def make_form_part(name, content, extra=b""):
    return b'--cut\r\nContent-Disposition: form-data; name="%s"%s\r\n\r\n%s\r\n' % (name, extra, content)


@settings(deadline=None, database=None, max_examples=30)
@given(MEMBERS, MEMBERS, st.sampled_from([None, 1]))
def test_only_the_outer_model_of_any_json_object_changes(before, after, indent):
    def build_body(model):
        return json.dumps(before | {"model": model} | after, indent=indent, ensure_ascii=False).encode()

    assert rename_model(build_body("chat")) == build_body("own")


def test_a_window_boundary_may_be_at_any_offset():
    tail = rb'\\\"\\", "x": [{"model": "}\""}], "model" : "chat", "n": 1.50e0}'
    for padding in range(16 * 1024 - len(tail) - 10, 16 * 1024):
        body = b'{"p": "' + b"x" * padding + tail
        assert rename_model(body) == body.replace(b"chat", b"own")


@settings(deadline=None, database=None, max_examples=15)
@given(VALUES)
def test_a_model_is_found_after_a_value_that_spans_many_windows(value):
    item = json.dumps({"model": value, "text": ']}"\\'})
    body = '{"messages": [' + ",".join([item] * (100_000 // len(item))) + '], "model": "%s"}'
    assert rename_model(body.replace("%s", "chat").encode()) == body.replace("%s", "own").encode()


def test_a_byte_order_mark_and_an_escaped_key_are_supported():
    assert rename_model(b'\xef\xbb\xbf {"m\\u006Fdel":"chat"}\n') == b'\xef\xbb\xbf {"m\\u006Fdel":"own"}\n'


@pytest.mark.parametrize(
    "body",
    [
        *(b"", b"{", b"[]", b"{}", b'"model"', b'{"model": []}', b'{"model": null}', b'{"model": "\xff"}'),
        *(b'{"model": "chat"} {}', b'{"model": "chat"]', b'{"model": "chat", "n": tru}', b'{"a": {"model": "chat"}}'),
        b'{"model": "chat", "mod\\u0065l": "other"}',
        pytest.param(b'{"model": "' + b"x" * 5000 + b'"}', id="long name"),
        pytest.param(b'{"model": "chat", "a": ' + b"[" * 900_000 + b"]" * 900_000 + b"}", id="deep"),
        pytest.param(
            b'{"model": "chat", "a": [' + b" " * 20_000 + b"[" * 300 + b"]" * 300 + b" " * 20_000 + b"]}", id="late"
        ),
        pytest.param(b'{"model": "chat", "a": "' + b"x" * 2_000_000, id="large and truncated"),
    ],
)
def test_invalid_json_is_rejected(body):
    with pytest.raises(GatewayHttpError) as exc_info:
        find_model_field(bytearray(body), JSON)
    assert exc_info.value.status == 400


@pytest.mark.parametrize("preamble", [b"", b"\r\n", b"ignored\r\n"])
def test_only_the_model_of_a_form_changes(preamble):
    file = make_form_part(
        b"file", b'\r\n--cu\r\nname="model"\r\n\r\nchat' + bytes(range(256)), b'; filename="; name=model"'
    )

    def build_body(model):
        return (
            preamble
            + file
            + make_form_part(b"empty", b"")
            + make_form_part(b"model", model)
            + make_form_part(b"last", b"chat")
            + b"--cut--"
        )

    assert rename_model(build_body(b"chat"), FORM) == build_body(b"own")


@pytest.mark.parametrize(
    ("body", "content_type"),
    [
        (make_form_part(b"model", b"chat") * 2 + b"--cut--", FORM),
        (make_form_part(b"file", b"chat") + b"--cut--", FORM),
        (make_form_part(b"model", b"chat"), FORM),
        (make_form_part(b"model", b"\xff") + b"--cut--", FORM),
        (make_form_part(b"model", b"chat") + make_form_part(b"x", b"") * 1000 + b"--cut--", FORM),
        (make_form_part(b"model", b"chat") + b"--cut--", "multipart/form-data"),
        (b'{"model": "chat"}', FORM),
    ],
    ids=["repeated", "missing", "truncated", "not text", "many parts", "no boundary", "no parts"],
)
def test_an_invalid_form_is_rejected(body, content_type):
    with pytest.raises(GatewayHttpError) as exc_info:
        find_model_field(bytearray(body), content_type)
    assert exc_info.value.status == 400
