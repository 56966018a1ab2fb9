"""Computes the Xet hash of a stream, with hf_xet in a child process.

hf_xet can only hash a path, so the child hashes its standard input. In this process, hf_xet would install a SIGINT
handler, and would hash at most 8 streams at a time, which deadlocks a copy that has more files open.
"""

import subprocess
import sys
import weakref
from functools import cached_property

from ttmodel.errors import Error, suppress_and_log

CHILD_SCRIPT = """
import os
os.environ["HF_XET_LOG_DEST"] = os.devnull  # By default, each import of hf_xet creates a log file.
import hf_xet
print(hf_xet.hash_files(["/dev/stdin"])[0].hash)
"""


class XetHash:
    """The `update` and `hexdigest` of a hashlib object. No data can be added after `hexdigest`."""

    def update(self, data: bytes) -> None:
        assert self._child.stdin
        with suppress_and_log(BrokenPipeError):  # `hexdigest` reports why the child has exited.
            self._child.stdin.write(data)

    def hexdigest(self) -> str:
        return self._digest

    @cached_property
    def _digest(self) -> str:
        stdout, stderr = self._child.communicate()
        if self._child.returncode:
            raise Error(
                f"hf_xet cannot compute the checksum of a file in a Xet V2 repo (exit code {self._child.returncode})",
                "Install tt-model again, which also installs hf_xet.",
                stderr.decode(errors="replace").splitlines()[-1:],
            )
        return stdout.decode().strip()

    @cached_property
    def _child(self) -> subprocess.Popen[bytes]:
        child = subprocess.Popen(
            (sys.executable, "-P", "-c", CHILD_SCRIPT),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C reaches only the parent. The child exits at the end of its input.
        )
        weakref.finalize(self, _stop_child, child)
        return child


def _stop_child(child: subprocess.Popen[bytes]) -> None:
    """Kill and reap the child of a stream that was not read to its end."""
    with suppress_and_log(BrokenPipeError), child:
        child.kill()
