"""Digests, fingerprints and label names never change: signatures, stored files and running containers contain them."""

import json
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest

from ttmodel.launch import labels
from ttmodel.manifest.measurements import compute_profile_digest
from ttmodel.manifest.published_cache import parse_caches
from ttmodel.remotes.archive_contents import ArchivedCache
from ttmodel.store.index import PackageIndex
from ttmodel.store.layout import StoreLayout

FIXTURES = Path(__file__).with_name("release_4626c86")
EXPECTED = json.loads(Path(__file__).with_name("digests.json").read_text())


@pytest.fixture(scope="module")
def version(tmp_path_factory):
    """The current version in the home that release 4626c86 wrote."""
    home = tmp_path_factory.mktemp("home")
    with tarfile.open(FIXTURES / "home.tar.gz") as archive:
        archive.extractall(home, filter="tar")
    records = PackageIndex(StoreLayout(home / ".cache/tt-model")).iter_records()
    return next(version for _, version in records if version.revision == EXPECTED["revision"])


@pytest.fixture(scope="module")
def published_cache():
    with tarfile.open(FIXTURES / "repository.tar.gz") as archive:
        (cache,) = parse_caches(archive.extractfile("compile-caches/index.json").read(), "index.json")
    return cache


def test_version_fingerprints_are_unchanged(version):
    fingerprints = [version.content, version.content_by_files, version.view_name]
    assert fingerprints == [EXPECTED["content"], EXPECTED["content by files"], EXPECTED["view name"]]


def test_cache_keys_are_unchanged(version):
    cache_keys = {profile.name: version.get_cache_key(profile).name for profile in version.manifest.profiles}
    assert cache_keys == EXPECTED["cache keys"]


def test_profile_digest_is_unchanged(version):
    assert compute_profile_digest(version.manifest, "p150") == EXPECTED["profile digest"]


def test_signed_digests_of_a_published_cache_are_unchanged(published_cache):
    assert published_cache.digest == EXPECTED["published cache"]
    with_tensors = replace(published_cache, tensors=published_cache.compiled)
    assert with_tensors.digest == EXPECTED["published cache with tensors"]


def test_signed_digest_of_an_archived_cache_is_unchanged(published_cache):
    cache = ArchivedCache("acme/golden-package", published_cache.key, ("p150",), 8)
    assert cache.compute_digest("0" * 64) == EXPECTED["archived cache"]


def test_statement_serializes_to_the_signed_payload(version):
    (signature,) = version.signatures
    signed_document = json.loads(signature.envelope[0])
    assert json.loads(signature.statement.to_payload([])) == signed_document | {"subject": []}


def test_label_names_are_unchanged():
    label_names = {value for value in vars(labels).values() if isinstance(value, str)}
    assert set(EXPECTED["label names"]) - label_names == set()
