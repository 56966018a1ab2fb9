"""Runs `tt-model` in forks of a process that has done the imports, which are most of a short command's time.

A fork may also run as another user, under a limit on file sizes, or die by kill -9 at a chosen step.
"""

import atexit
import contextlib
import functools
import importlib
import itertools
import json
import os
import pkgutil
import resource
import shlex
import signal
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

import typer

from support.cli_environment import CLI_PATH, CliEnvironment
from support.disks import reject_locks
from support.processes import Process
from support.shares import apply_share_restrictions
from support.users import switch_user

KILL_POINT_EVENTS = ("os.rename", "os.remove", "os.symlink", "os.truncate", "http.client.send")
# These are imported in advance only to save time. A fork can import anything else itself.
SLOW_IMPORTS = ("aiohttp", "docker", "httpcore2", "jsonschema", "huggingface_hub.utils")
FRESH_IMPORTS = ("huggingface_hub", "ttmodel.hub.writer", "ttmodel.hub.library", "ttmodel.hub.xet_uploads")


class ForkingCliEnvironment(CliEnvironment):
    def start(self, *args, env=None, stdin="", program=CLI_PATH, **options):
        """Further options: `uid` and `groups`; `file_limit` in bytes; `die_at`, a step's number or (event, text).

        With `no_locks`, the name of an error number, each flock fails with that error.
        """
        if program != CLI_PATH or stdin:
            return super().start(*args, env=env, stdin=stdin, program=program)
        env = self.env | {key: str(value) for key, value in (env or {}).items()}
        self._processes.append(
            ForkedProcess([str(argument) for argument in args], self._allocate_path("run"), env, self.cwd, options)
        )
        return self._processes[-1]


class ForkedProcess(Process):
    def __init__(self, args, directory, env, cwd, options):
        self.command, self._directory = shlex.join(["tt-model", *args]), directory
        directory.mkdir()
        for name in ("in", "out", "err"):
            (directory / name).touch()
        parent = _get_fork_server(Path("/proc/thread-self/ns/net").readlink())
        self.pid = _send_request(parent, args=args, directory=str(directory), env=env, cwd=str(cwd), **options)
        self._child = _Child(parent, self.pid)


class _Child:
    """The subset of `subprocess.Popen` that Process uses."""

    def __init__(self, parent, pid):
        self._parent, self.pid, self.returncode = parent, pid, None

    def poll(self):
        with self._parent[1]:  # A process can be reaped only once, and two threads may poll.
            if self.returncode is None:
                self.returncode = _send_request(self._parent, poll=self.pid)
        return self.returncode

    def wait(self, timeout):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired("tt-model", timeout)
            time.sleep(0.02)


@functools.cache
def _get_fork_server(network):
    """Return the fork server for the namespace `network`, because a fork inherits its parent's namespace."""
    command = [sys.executable, "-m", __name__]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    env = {"LANG": "C.UTF-8", "HF_ENDPOINT": "nowhere:"}  # Code that keeps this value by mistake reaches no Hub.
    parent = subprocess.Popen(command, cwd=Path(__file__).parents[1], env=env, text=True, **pipes)
    atexit.register(parent.communicate)
    return parent, threading.RLock()


def _send_request(parent_and_lock, **request):
    parent, lock = parent_and_lock
    with lock:
        print(json.dumps(request), file=parent.stdin, flush=True)
        return json.loads(parent.stdout.readline())


def _serve_requests():
    import ttmodel

    # A lazy import of a loaded module binds at once, so FRESH_IMPORTS must not be loaded before our modules.
    module_names = [module.name for module in pkgutil.walk_packages(ttmodel.__path__, "ttmodel.")]
    for name in module_names:
        if not name.startswith(FRESH_IMPORTS):
            importlib.import_module(name)
    assert not [name for name in sys.modules if name.startswith(FRESH_IMPORTS)]
    for name in SLOW_IMPORTS:
        importlib.import_module(name)
    _warm_up_typer()
    # This library reads the environment as it is imported, so each fork imports it again.
    for name in [name for name in sys.modules if name.startswith(FRESH_IMPORTS)]:
        del sys.modules[name]
    for request in map(json.loads, sys.stdin):
        if "poll" in request:
            exited_pid, status = os.waitpid(request["poll"], os.WNOHANG)
            response = os.waitstatus_to_exitcode(status) if exited_pid else None
        elif response := os.fork():
            with contextlib.suppress(OSError):
                os.setpgid(response, response)
        else:
            os._exit(_run_command(**request))
        print(json.dumps(response), flush=True)


def _warm_up_typer():
    """Typer imports many modules the first time that it parses a command."""

    def command(argument: str, number: int = 0, path: Path | None = None, flag: bool = False):
        pass

    app = typer.Typer()
    app.command()(command)
    app(["word"], standalone_mode=False)


def _run_command(args, directory, env, cwd, uid=None, groups=(), file_limit=None, die_at=None, no_locks=None):
    try:
        os.setpgid(0, 0)
        for number, name in enumerate(("in", "out", "err")):
            os.dup2(os.open(f"{directory}/{name}", os.O_RDWR), number)
        os.chdir(cwd)
        os.environ.update(env)
        apply_share_restrictions()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if uid:
            switch_user(uid, groups, Path(directory).parent)
        if file_limit:
            resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))
        if no_locks:
            sys.addaudithook(functools.partial(reject_locks, no_locks))
        if die_at is not None:
            sys.addaudithook(functools.partial(_kill_at_step, die_at, itertools.count()))
        sys.argv = ["tt-model", *args]
        sys.modules["ttmodel.cli.main"].main()
    except SystemExit as exit_request:
        return exit_request.code or 0
    except BaseException:
        traceback.print_exc()
        return 70
    finally:
        sys.stdout.flush()
    return 0


def _kill_at_step(kill_point, steps, event, arguments):
    """Send SIGKILL at `kill_point`. Python raises each audit event just before the operation."""
    if event in KILL_POINT_EVENTS and (
        next(steps) == kill_point
        if isinstance(kill_point, int)
        else event == kill_point[0] and kill_point[1] in str(arguments)
    ):
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    _serve_requests()
