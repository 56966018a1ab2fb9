"""The entry point."""

import gc
import signal
import sys

from ttmodel import __version__
from ttmodel.cli import streams
from ttmodel.errors import Error
lazy from ttmodel.cli.app import run_app
lazy from ttmodel.cli.output import print_error


def main() -> None:
    """Run the command in `sys.argv`, and exit with its code."""
    gc.set_threshold(50_000)  # At the default, imports are interrupted by many collections that free nothing.
    streams.install_streams()
    # A terminated command must clean up like an interrupted one, or it would leave devices reserved.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup it is ignored, and stays so.
        signal.signal(signal.SIGHUP, _handle_hangup)
    code = None
    try:
        code = _run_command(sys.argv[1:])
        sys.stdout.flush()
    except KeyboardInterrupt:
        code = 130
    except BrokenPipeError:
        code = code or 1
    except Error as error:
        print_error(error)
        code = code or 1
    gc.freeze()  # Otherwise the interpreter traverses every object again as it exits.
    sys.exit(code)


def _run_command(arguments: list[str]) -> str | int | None:
    if arguments == ["--version"]:
        print(f"tt-model {__version__}")
        return 0
    try:
        run_app(arguments)
    except KeyboardInterrupt:
        return 130
    except SystemExit as end:
        return end.code
    return 0


def _handle_hangup(*_: object) -> None:
    """Both the shell and the kernel send this signal, and the second one must not interrupt the clean-up."""
    signal.signal(signal.SIGHUP, lambda *_: None)
    signal.raise_signal(signal.SIGTERM)
