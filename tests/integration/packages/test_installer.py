"""`Installer`, `Client.pull` and `Client.list_packages`, called in this process."""

import json
import subprocess
import sys
from dataclasses import asdict

import pytest
from huggingface_hub import constants
from support.pulls import flip_byte, generate_random_bytes, get_blob_path

from ttmodel.client import Client
from ttmodel.errors import ConflictError, NotInstalledError
from ttmodel.events import ProgressEvent
from ttmodel.packages.local_package import InstallOptions


@pytest.fixture
def events():
    return []


@pytest.fixture
def client(cli, events, monkeypatch):
    for name, value in {**cli.env, "no_proxy": "*"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(constants, "ENDPOINT", cli.hub.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cli.home / ".cache/huggingface/hub"))
    return Client(on_event=events.append)


def fetch_newest(client, package_id):
    package = client.services.resolver.resolve(client.parse_target(package_id), refresh=True)
    return client.services.installer.fetch(package, InstallOptions(weights=False))


def get_current_revision(client):
    [package] = client.list_packages()
    return package.revision


@pytest.mark.smoke
def test_results_have_the_fields_of_the_json(cli, client):
    published = cli.publish()
    result = client.pull(cli.id, with_weights=True)
    assert result.revision == published.commit
    assert result.is_new
    pull_json = cli.run("pull", cli.id, "--json").json
    assert {key: getattr(result, key) for key in pull_json} == pull_json
    summaries = [asdict(package) for package in client.list_packages()]
    assert json.loads(json.dumps(summaries)) == cli.run("list", "--json").json


def test_a_dry_run_installs_nothing(cli, client):
    published = cli.publish()
    preview = client.pull(cli.id, with_weights=True, dry_run=True)
    assert preview.revision == published.commit
    assert preview.problems == []
    assert all(part.bytes_to_fetch for part in preview.parts)
    assert client.list_packages() == []


def test_a_fetched_version_is_leased_and_becomes_current_only_when_activated(cli, client):
    first = cli.publish()
    client.pull(cli.id)
    second = cli.publish(version=2)
    services = client.services
    with fetch_newest(client, cli.id) as local_package:
        assert get_current_revision(client) == first.commit
        assert not services.store_pruner.prune(include_weights=True)
        with pytest.raises(ConflictError):
            services.uninstaller.remove_packages([cli.id], keep_cache=False, include_weights=False)
        services.installer.activate(local_package)
    assert get_current_revision(client) == second.commit
    assert services.installer.rollback(cli.id).current.revision == first.commit


def test_df_and_prune_agree_on_a_version_that_was_never_activated(cli, client):
    cli.publish()
    client.pull(cli.id)
    second = cli.publish(version=2)
    services = client.services
    with fetch_newest(client, cli.id):
        states = {item.state for item in services.disk_usage_analyzer.measure().items}
        assert states == {"current", "in-use"}
    usage_items = services.disk_usage_analyzer.measure().items
    unused_bytes = sum(item.bytes for item in usage_items if item.state == "unused" and item.kind == "blobs")
    estimated_space = services.store_pruner.estimate(include_weights=False)
    freed_space = services.store_pruner.prune(include_weights=False)
    assert unused_bytes > 0
    for space in (estimated_space, freed_space):
        assert sum(size for item, size in space.items() if item.kind == "blobs") == unused_bytes
    assert second.image.tag not in cli.list_images()


def test_a_rollback_without_a_previous_version_raises_not_installed_error(cli, client):
    cli.publish()
    client.pull(cli.id)
    with pytest.raises(NotInstalledError):
        client.services.installer.rollback(cli.id)


def test_progress_events_of_hashing_threads_name_the_package(cli, client, events):
    published = cli.publish(layers=[{"/data": generate_random_bytes(50_000)}])
    client.pull(cli.id)
    flip_byte(get_blob_path(cli, published.image.layers[-2]))
    events.clear()
    result = client.services.target_verifier.verify(client.parse_target(cli.id), repair=False)
    assert len(result.problems) == 1
    assert {event.package for event in events if isinstance(event, ProgressEvent)} == {cli.id}


def test_list_packages_imports_no_engine_or_http_client(cli):
    cli.publish()
    cli.run("pull", cli.id)
    program = "import sys; from ttmodel.client import Client; assert Client().list_packages(); print(*sys.modules)"
    process = subprocess.run([sys.executable, "-c", program], env=cli.env, capture_output=True, text=True, check=True)
    heavy_modules = {"docker", "httpx2", "ttmodel.engine.client", "ttmodel.hub.client", "ttmodel.transfer.http"}
    assert heavy_modules.isdisjoint(process.stdout.split())
