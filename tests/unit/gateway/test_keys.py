import logging
import os
import subprocess
import sys

import pytest

from ttmodel.gateway.keys import KeyRecord, KeyStore, parse_keys


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_keys_are_parsed_in_common_encodings(encoding):
    text = "first\r\n\r\n  # a comment\r\n\t second#2 \nschlüssel"
    assert parse_keys(text.encode(encoding)).keys() == {"first", "second#2", "schlüssel"}


@pytest.mark.parametrize(
    ("line", "expected_key", "expected_name"),
    [
        ("secret  # ci-runner", "secret", "ci-runner"),
        ("secret\t#ci-runner ", "secret", "ci-runner"),
        ("secret\N{NO-BREAK SPACE}# runner #2", "secret", "runner #2"),
        ("se#cret # alice", "se#cret", "alice"),
        ("secret #", "secret", None),
        ("secret # alice\nsecret # bob", "secret", "alice"),
    ],
)
def test_a_trailing_comment_is_the_name_of_the_key(tmp_path, line, expected_key, expected_name):
    path = tmp_path / "keys.txt"
    path.write_text(line)
    keys = KeyStore()
    keys.load(path)
    assert keys.find_record(expected_key) == KeyRecord(expected_name)
    assert not keys.is_authorized(line)


@pytest.mark.parametrize("data", [b"secret\xff\xfe\n", b"secret\0\0\n"])
def test_binary_data_is_rejected(data):
    with pytest.raises(ValueError, match=r"^it "):
        parse_keys(data)


def test_keys_can_be_parsed_without_aiohttp():
    program = "import sys, ttmodel.gateway.keys; sys.exit('aiohttp' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_access_is_denied_before_loading_and_open_without_a_key_file():
    keys = KeyStore()
    assert not keys.is_authorized(None)
    assert not keys.is_authorized("")
    keys.load(None)
    assert keys.is_authorized(None)
    assert keys.is_authorized("any")


@pytest.mark.parametrize(
    "replace_file",
    [
        lambda path: None,
        lambda path: path.touch(),
        lambda path: path.mkdir(),
        lambda path: path.symlink_to(path),
        lambda path: path.write_bytes(b"secret\n\xff"),
        lambda path: path.write_bytes(b"secret" + b"\n" * 1_000_000),
        os.mkfifo,
    ],
    ids=["missing", "empty", "directory", "unreadable", "undecodable", "oversized", "fifo"],
)
def test_an_invalid_key_file_denies_all_access_and_is_logged_once(tmp_path, caplog, replace_file):
    caplog.set_level(logging.INFO)
    keys = KeyStore()
    path = tmp_path / "keys.txt"
    path.write_text("secret\n")
    keys.load(path)
    assert keys.is_authorized("secret")
    path.unlink()
    replace_file(path)
    keys.load(path)
    keys.load(path)
    assert not any(map(keys.is_authorized, ("secret", "", None)))
    assert [record.levelname for record in caplog.records] == ["INFO", "WARNING"]
    assert "secret" not in caplog.text


def test_every_route_except_health_requires_a_current_key(gateway_client, tmp_path):
    server = gateway_client.serve()
    path = tmp_path / "keys.txt"
    path.write_text("first\nschlüssel\n", encoding="utf-8")
    gateway_client.gateway.keys.load(path)
    for value in (None, "Bearer", "Bearer firs", "Bearer first1", "first", "Basic first", b"Bearer \xff"):
        headers = {"Authorization": value} if value else {}
        replies = [gateway_client.get(path, headers=headers) for path in ("/metrics", "/v1/models", "/v1/models/chat")]
        assert [reply.error_status for reply in (*replies, gateway_client.send(headers=headers))] == [401] * 4
    assert gateway_client.get("/health").status == 200
    assert not server.received
    for value in ("Bearer first", "bearer  first", "Bearer schlüssel".encode()):
        assert gateway_client.send(headers={"Authorization": value}).status == 200
    path.write_text("second\n")
    gateway_client.gateway.keys.load(path)
    assert [gateway_client.send(headers={"Authorization": f"Bearer {key}"}).status for key in ("first", "second")] == [
        401,
        200,
    ]
