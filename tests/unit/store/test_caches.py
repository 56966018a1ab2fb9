import json

import pytest

from ttmodel.errors import UnsupportedFormatError
from ttmodel.store.caches import CACHE_METADATA_FILE, CompileCache, get_startup_durations, record_startup_duration
from ttmodel.store.layout import StoreLayout


def test_a_cache_of_a_newer_format_is_neither_interpreted_nor_changed(tmp_path):
    metadata_path = tmp_path / CACHE_METADATA_FILE
    text = json.dumps({"format": 2, "warm": True, "profiles": ["p150"]})
    metadata_path.write_text(text)
    (tmp_path / "cache").mkdir()
    cache = CompileCache(tmp_path)
    assert not cache.is_warm
    cache.mark_warm("p300", "startup")
    with pytest.raises(UnsupportedFormatError):
        cache.clear()
    assert metadata_path.read_text() == text
    assert (tmp_path / "cache").is_dir()


def test_startup_durations_of_a_newer_format_are_neither_interpreted_nor_changed(tmp_path):
    layout = StoreLayout(tmp_path)
    record_startup_duration(layout, "acme/tiny", "p150", "cold", 5)
    (record_path,) = layout.startup_durations.iterdir()
    text = json.dumps({"format": 2, "cold": 5000})
    record_path.write_text(text)
    assert get_startup_durations(layout, "acme/tiny", "p150") == {}
    record_startup_duration(layout, "acme/tiny", "p150", "warm", 1)
    assert record_path.read_text() == text
