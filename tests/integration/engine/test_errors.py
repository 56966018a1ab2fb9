import logging

import pytest

from ttmodel.engine import client, containers
from ttmodel.engine.container_list import list_container_summaries
from ttmodel.settings import Settings


@pytest.mark.parametrize(
    ("message", "status", "expected_class"),
    [
        ('Conflict. The container name "/a" is already in use by container "b"', 409, client.NameInUseError),
        ('the container name "a" is already in use by b', 500, client.NameInUseError),
        ("listen tcp4 127.0.0.1:20000: bind: address already in use", 500, client.PortBindingError),
        ("Bind for 127.0.0.1:20000 failed: port is already allocated", 500, client.PortBindingError),
        ('could not select device driver "" with capabilities: [[gpu]]', 500, client.NoGpuSupportError),
        ("container has already been removed", 500, client.EngineNotFoundError),
        ("No such image: a", 404, client.EngineNotFoundError),
        ("removal of container a is already in progress", 409, client.EngineConflictError),
        ("no space left on device", 500, client.EngineApiError),
    ],
)
def test_an_engine_error_is_classified(message, status, expected_class):
    assert type(client.classify_engine_error("do it", message, status)) is expected_class


def test_requests_and_ignored_errors_are_logged_without_the_query(engine, engine_variables, caplog):
    caplog.set_level(logging.DEBUG, "ttmodel")
    container_engine = client.ContainerEngine(Settings(engine_variables))
    assert list_container_summaries(container_engine, label="no-such-label") == []
    assert containers.inspect_container(container_engine, "no-such-container") is None
    for expected in ("/containers/json 200", "/containers/no-such-container/json 404", "Ignored EngineNotFoundError"):
        assert expected in caplog.text
    assert "no-such-label" not in caplog.text
