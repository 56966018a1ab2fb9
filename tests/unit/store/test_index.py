"""`format_1/` is a store as the first release wrote it. Every later release has to open it: never regenerate it."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from ttmodel.errors import IntegrityError, UnsupportedFormatError
from ttmodel.store.caches import get_compile_cache
from ttmodel.store.index import CorruptRecordError, PackageIndex
from ttmodel.store.layout import StoreLayout

PACKAGE = "acme/tiny"


@pytest.fixture
def index(tmp_path):
    return PackageIndex(StoreLayout(shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "store")))


def test_the_first_releases_store_opens_and_keeps_its_compile_cache(index):
    current, previous = index.get("ACME/Tiny").versions
    assert (current.pin, previous.pin) == ("v2", None)
    assert current.tag == "tt-model/tiny:ab8ac754664f"
    assert len(current.image.layers) == 4
    assert [sum(file.size for _, file in version.weights_files.values()) for version in (current, previous)] == [
        500_014,
        500_034,
    ]
    assert (
        get_compile_cache(index.layout, current, current.manifest.default_profile).directory.name
        == "c657ca82b999b9a1c5247871"
    )


def test_changing_a_package_preserves_the_data_of_other_tools(index):
    entries = json.loads(index.layout.index.read_text())
    entries[PACKAGE]["note"] = "custom"
    entries["other/bundle"] = {"venv": "/opt/venv"}
    index.layout.index.write_text(json.dumps(entries))
    original = index.get(PACKAGE)
    index.swap_versions(original, "sha256:0")
    assert index.get(PACKAGE).versions == original.versions[::-1]
    entries = json.loads(index.layout.index.read_text())
    assert (entries[PACKAGE]["note"], entries["other/bundle"]) == ("custom", {"venv": "/opt/venv"})


def test_concurrent_installs_are_all_recorded(index):
    version = index.get(PACKAGE).current
    names = [f"acme/tiny-{number}" for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: index.install(replace(version, id=name), "sha256:0"), names))
    assert index.list_ids() == [PACKAGE, *names]


def test_newer_format_requires_an_upgrade(index):
    index.layout.index.write_text(index.layout.index.read_text().replace('"format": 1', '"format": 99'))
    with pytest.raises(UnsupportedFormatError, match="Upgrade"):
        index.get(PACKAGE)


@pytest.mark.parametrize("text", ["", "[]", '{"acme/tiny": {'])
def test_corrupt_index_is_reported_and_never_overwritten(index, text):
    version = index.get(PACKAGE).current
    index.layout.index.write_text(text)
    with pytest.raises(IntegrityError, match="is corrupt"):
        index.install(version, "sha256:0")
    assert index.layout.index.read_text() == text


@pytest.mark.parametrize("corrupt_part", ["record", "manifest in the record", "tt_model key"])
def test_corrupt_entry_is_reported_and_repaired_by_an_install(index, corrupt_part):
    version = index.get(PACKAGE).current
    entries = json.loads(index.layout.index.read_text())
    record = index.layout.versions / f"{entries[PACKAGE]['tt_model']['current']}.json"
    match corrupt_part:
        case "record":
            record.write_text("{")
        case "manifest in the record":
            record.write_text(json.dumps(json.loads(record.read_text()) | {"manifest_text": "{}"}))
        case "tt_model key":
            index.layout.index.write_text(json.dumps({PACKAGE: entries[PACKAGE] | {"tt_model": "?"}}))
    with pytest.raises(CorruptRecordError, match=f"tt-model pull {PACKAGE}"):
        index.get(PACKAGE)
    index.install(version, "sha256:0")
    assert index.get(PACKAGE).current == version


def test_compile_cache_differs_by_image_weights_architecture_and_mesh(index):
    current, previous = index.get(PACKAGE).versions
    other_arch = current.manifest_bytes.replace(b'"blackhole"', b'"wormhole_b0"')
    changes = [{}, {"image": previous.image}, {"weights": previous.weights}, {"manifest_bytes": other_arch}]
    versions = [replace(current, **change) for change in changes]
    caches = [
        get_compile_cache(index.layout, version, profile)
        for version in versions
        for profile in version.manifest.profiles
    ]
    assert len(set(caches)) == len(caches) == 12
    assert (
        get_compile_cache(index.layout, replace(current, revision="0" * 40), current.manifest.profiles[0]) == caches[0]
    )
