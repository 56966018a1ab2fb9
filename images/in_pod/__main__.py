"""The helper in the pods of `tt-model export kubernetes`. It needs Python 3.8 or later, and no libraries.

    prepare PLAN VOLUME HF_HOME   download and verify the plan's files, and link the pinned snapshots into HF_HOME
    boot STATE PROBE COMMAND...   run COMMAND, one replica at a time until one has become ready with the compile cache
    answers PROBE                 succeed if the server is ready

PROBE is the server's port, followed by its health path if it declares one: 8000 or 8000/ready.

Replicas share the volume. They lock files with flock, which the kernel releases when a pod terminates.
"""

import json
import os
import signal
import sys
from pathlib import Path

from reporting import HelperError, log_message
from startup import is_server_ready, start_server


def run_prepare(plan_path: str, volume: str, hf_home: str) -> None:
    from prepare import prepare_pod  # The probe runs every few seconds, and must not pay for this import.

    plan = json.loads(Path(plan_path).read_text())
    prepare_pod(plan, Path(volume).resolve(), Path(hf_home))


def main(subcommand: str, *arguments: str) -> None:
    # Process 1 of a container receives only the signals for which it has a handler.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(128 + signal.SIGTERM))
    try:
        if subcommand == "prepare":
            run_prepare(*arguments)
        elif subcommand == "boot":
            state_directory, probe_target, *command = arguments
            start_server(Path(state_directory), probe_target, command)
        elif not is_server_ready(arguments[0]):
            sys.exit(1)
    except (HelperError, OSError) as error:
        log_message(f"error: {error}")
        os._exit(1)  # sys.exit would wait for the download threads.


main(*sys.argv[1:])
