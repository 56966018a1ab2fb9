import json

import pytest
from support.factories import make_document
from support.manifests import MANIFEST

from ttmodel.client import Client
from ttmodel.errors import TrustPolicyError
from ttmodel.packages.candidates import ResolvedPackage, read_staged_package
from ttmodel.trust.keys import generate_key_pair


@pytest.fixture
def client(tmp_path, monkeypatch):
    for variable in ("XDG_CACHE_HOME", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(variable, str(tmp_path / variable))
    return Client()


@pytest.fixture
def manifest_path(tmp_path):
    path = tmp_path / MANIFEST
    path.write_text(json.dumps(make_document()))
    return path


@pytest.fixture
def signature_required(client, tmp_path):
    generate_key_pair(tmp_path / "lab.key", tmp_path / "lab.pub", lambda: None)
    client.services.policy_editor.add_key(tmp_path / "lab.pub", "*")


def test_resolve_allows_an_unsigned_package_without_a_policy(client, manifest_path):
    package = client.services.resolver.resolve(client.parse_target(manifest_path))
    assert isinstance(package, ResolvedPackage)


@pytest.mark.usefixtures("signature_required")
def test_every_entry_point_applies_the_policy(client, manifest_path):
    resolver = client.services.resolver
    target = client.parse_target(manifest_path)
    with pytest.raises(TrustPolicyError):
        resolver.resolve(target)
    with pytest.raises(TrustPolicyError), resolver.prepare(target):
        pass
    with pytest.raises(TrustPolicyError), resolver.prepare_for_serving(target, profile=None):
        pass
    with pytest.raises(TrustPolicyError):
        resolver.resolve_installed(read_staged_package(manifest_path).version)


@pytest.mark.usefixtures("signature_required")
def test_inspect_reports_a_policy_failure(client, manifest_path):
    report = client.services.resolver.inspect(read_staged_package(manifest_path))
    assert isinstance(report.error, TrustPolicyError)
    assert not isinstance(report.package, ResolvedPackage)
