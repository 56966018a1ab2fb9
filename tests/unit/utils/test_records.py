import json
import os
from dataclasses import replace

import pytest

from ttmodel.errors import UnsupportedFormatError
from ttmodel.store.stacks import GatewayStatus, KeyDigest, ReplicaRecord, ReplicaStatus, StackState
from ttmodel.utils.records import InvalidRecordError, read_record, write_record

STATE = StackState(
    file="/stack.yaml",
    address="127.0.0.1",
    port=8000,
    keys=None,
    unhealthy_after=30.0,
    models={"chat": 1},
    members={"chat-1": ReplicaRecord("chat", "serving")},
    command="token",
    key_digest=KeyDigest("salt", "digest"),
)
STATUS = GatewayStatus(started=1.5, members={"chat-1": ReplicaStatus(model_names=("a",))}, draining=("chat-0",))


@pytest.mark.parametrize("record", [STATE, STATUS, replace(STATE, file=os.fsdecode(b"/not-utf8-\xff"))])
def test_record_round_trips_byte_for_byte(tmp_path, record):
    path = tmp_path / "record.json"
    write_record(path, record, format_version=1)
    data = path.read_bytes()
    decoded_record = read_record(path, type(record), max_format=1)
    assert decoded_record == record
    write_record(path, decoded_record, format_version=1)
    assert path.read_bytes() == data


@pytest.mark.parametrize("data", [b"", b"\xff", b"[]", b'{"pid": "x"}', b'{"members": {"a": 5}}'])
def test_invalid_record_raises(tmp_path, data):
    (tmp_path / "record.json").write_bytes(data)
    with pytest.raises(InvalidRecordError):
        read_record(tmp_path / "record.json", GatewayStatus, max_format=1)


def test_newer_format_raises(tmp_path):
    write_record(tmp_path / "record.json", STATUS, format_version=2)
    with pytest.raises(UnsupportedFormatError):
        read_record(tmp_path / "record.json", GatewayStatus, max_format=1)


def test_corrupt_key_name_does_not_disable_the_api_key(tmp_path):
    path = tmp_path / "state.json"
    write_record(path, STATE, format_version=1)
    document = json.loads(path.read_bytes())
    document["key_digesT"] = document.pop("key_digest")
    path.write_text(json.dumps(document))
    with pytest.raises(InvalidRecordError):
        read_record(path, StackState, max_format=1)
