"""Listings share their inspections, and a reservation lasts as long as its creator runs."""

import os
import time

import pytest
from support.manifests import LABEL

from ttmodel.engine.client import ContainerEngine
from ttmodel.engine.servers import UNLABELLED_START_SECONDS, ServerRepository
from ttmodel.host.liveness import create_liveness_token
from ttmodel.launch import labels
from ttmodel.settings import Settings


@pytest.fixture
def container_engine(engine_variables):
    return ContainerEngine(Settings(engine_variables))


@pytest.fixture
def repository(container_engine):
    return ServerRepository(engine=container_engine)


@pytest.fixture
def create_server(cli, base_image):
    def create_container(extra_labels=None):
        server_labels = {
            LABEL: cli.name,
            labels.REPO: cli.id,
            labels.PROFILE: "default",
            labels.FORMAT: "1",
            labels.OWNER: str(os.getuid()),
            **(extra_labels or {}),
        }
        return cli.engine.containers.create(base_image, entrypoint=["none"], labels=server_labels)

    return create_container


def is_reserving(repository, container):
    return container.id in [instance.id for instance in repository.list_reserving()]


def advance_clock(monkeypatch, seconds):
    get_real_time = time.time
    monkeypatch.setattr(time, "time", lambda: get_real_time() + seconds)


def test_cached_listings_inspect_a_container_again_only_after_a_change(container_engine, repository, create_server):
    request_urls = []
    container_engine.api.hooks["response"].append(lambda response, **_: request_urls.append(response.url))
    with create_liveness_token() as token:
        container = create_server({labels.CREATOR: token})
        for _ in range(5):
            repository.list_live_or_managed()
        assert sum(container.id in url for url in request_urls) == 1

        container.rename(f"{container.name}-renamed")
        assert f"{container.name}-renamed" in [instance.name for instance in repository.list_live_or_managed()]

        container.remove()
        assert not is_reserving(repository, container)


def test_a_created_container_reserves_while_its_creator_runs(repository, create_server, monkeypatch):
    with create_liveness_token() as token:
        container = create_server({labels.CREATOR: token})
        advance_clock(monkeypatch, 10 * UNLABELLED_START_SECONDS)
        assert is_reserving(repository, container)
        monkeypatch.undo()
    assert not is_reserving(repository, container)


def test_a_created_container_without_a_creator_reserves_for_a_limited_time(repository, create_server, monkeypatch):
    container = create_server()
    assert is_reserving(repository, container)
    advance_clock(monkeypatch, UNLABELLED_START_SECONDS)
    assert not is_reserving(repository, container)


@pytest.mark.smoke
def test_a_server_without_a_request_label_has_no_spec_or_version(cli, repository, create_server):
    create_server({labels.SETTINGS: '{"version":"01234567"}'})
    (server,) = repository.list_user_servers(package_id=cli.id.upper())
    assert server.spec is None
    assert server.version_label is None
