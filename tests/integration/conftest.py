import os
import shutil
import tempfile
from pathlib import Path

import pytest
from support.forked import ForkingCliEnvironment


@pytest.fixture
def cli(forking_cli):
    return forking_cli


@pytest.fixture
def multi_user_cli(engine, engine_variables, base_image):
    """A CLI environment in a directory that every user can access, unlike tmp_path."""
    if os.getuid():
        pytest.skip("only root can run commands as other users")
    directory = Path(tempfile.mkdtemp(prefix="tt-model-box-"))
    directory.chmod(0o755)
    cli = ForkingCliEnvironment(directory, engine, engine_variables)
    yield cli
    cli.close()
    shutil.rmtree(directory)
