"""Commands run as a user would run them, with no terminal."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import time
from dataclasses import dataclass

TIMEOUT = 120


def wait_until(condition, timeout=30):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not true after {timeout} s"
        time.sleep(0.02)
    return value


@dataclass(frozen=True)
class Result:
    command: str
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def __str__(self):
        return f"$ {self.command}\nexit {self.code}\n--- stdout\n{self.out}\n--- stderr\n{self.err}"


class Process:
    """A command in a process group of its own. Its output goes to files in `directory`, so it never blocks."""

    def __init__(self, argv, directory, *, env, cwd, stdin=""):
        argv = [str(argument) for argument in argv]
        self.command = shlex.join(argv)
        self._directory = directory
        directory.mkdir()
        (directory / "in").write_text(stdin)
        with (
            (directory / "in").open() as source,
            (directory / "out").open("w") as out,
            (directory / "err").open("w") as err,
        ):
            self._child = subprocess.Popen(
                argv, env=env, cwd=cwd, stdin=source, stdout=out, stderr=err, start_new_session=True
            )
        self.pid = self._child.pid

    @property
    def out(self):
        return (self._directory / "out").read_text(errors="replace")

    @property
    def err(self):
        return (self._directory / "err").read_text(errors="replace")

    @property
    def running(self):
        return self._child.poll() is None

    def wait_for(self, text, timeout=30):
        """Wait until either stream has shown `text`."""
        with contextlib.suppress(AssertionError):
            wait_until(lambda: not self.running or text in self.out + self.err, timeout)
        assert text in self.out + self.err, f"{text!r} was not printed\n{self._get_result()}"

    def wait(self, timeout=TIMEOUT):
        """Return the Result for any exit code, which is the negated signal number if a signal ended it."""
        try:
            self._child.wait(timeout)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"still running after {timeout} s\n{self.kill()}") from None
        return self._get_result()

    def interrupt(self):
        """Send SIGINT, and return the Result."""
        return self.send_signal(signal.SIGINT)

    def kill(self):
        """Send SIGKILL, and return the Result."""
        return self.send_signal(signal.SIGKILL)

    def send_signal(self, number):
        if self.running:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, number)
        return self.wait()

    def _get_result(self):
        return Result(self.command, self._child.returncode, self.out, self.err)
