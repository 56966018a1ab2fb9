import contextlib

import pytest
from support.pods import Volume


@pytest.fixture
def volume(tmp_path, hub):
    with contextlib.closing(Volume(tmp_path, hub)) as volume:
        yield volume
