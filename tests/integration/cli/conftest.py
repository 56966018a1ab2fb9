import re
import sys

import pytest
from support.cli_environment import CLI_PATH

IN_TERMINAL = "import os, pty, sys; sys.exit(os.waitstatus_to_exitcode(pty.spawn(sys.argv[1:])))"


@pytest.fixture
def run_in_terminal(cli):
    """Runs a command on a terminal of 80 columns, and returns all that it wrote."""

    def run(*args, program=(CLI_PATH,), code=0, env=None):
        env = {"TERM": "xterm", "COLUMNS": 80, **(env or {})}
        result = cli.start("-c", IN_TERMINAL, *program, *args, program=sys.executable, env=env).wait()
        assert result.code == code, str(result)
        return result.out

    return run


@pytest.fixture
def capture_screen(run_in_terminal):
    """Return only the results that a command shows on that terminal, and checks that they fit.

    A token that is longer than a line, such as a test's own path, gets a line to itself.
    """

    def run(*args, code=0):
        shown = run_in_terminal(*args, program=("sh", "-c", '"$0" "$@" 2>/dev/null', CLI_PATH), code=code)
        print(shown)
        assert [line for line in shown.splitlines() if len(line) > 80 and not re.fullmatch(r"  \S{79,}", line)] == []
        return shown

    return run
