"""Downloads one file with huggingface_hub, whose Xet protocol is faster on some networks and has no size limit.

It runs in a child process, because a stalled Xet transfer cannot be cancelled from within.
"""

import subprocess
import sys
import threading
import time
from pathlib import Path

from ttmodel.errors import suppress_and_log
from ttmodel.events import MessageEvent
from ttmodel.manifest.pins import PinnedWeights
from ttmodel.settings import Settings
from ttmodel.transfer.checksums import matches_file
from ttmodel.transfer.partial import read_received_counts
from ttmodel.transfer.transfer import Transfer
from ttmodel.utils.directories import make_shared_directory
from ttmodel.utils.filesystem import remove_tree

MAX_HTTP_FILE_SIZE = 50_000_000_000
MIN_XET_FILE_SIZE = 1_000_000

# The child ends when its input does, so it never outlives a killed pull.
CHILD_SCRIPT = """
import os, sys, threading
from huggingface_hub import hf_hub_download
from ttmodel import events, settings
from ttmodel.hub import library
from ttmodel.transfer import http, network
threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
library.configure_hub_library(http.HttpClient(network.Network(settings.Settings()), events.ignore_event))
repo_id, repo_type, commit, path, directory = sys.argv[1:]
hf_hub_download(repo_id, path, repo_type=repo_type, revision=commit, local_dir=directory)
"""

# Each transfer opens many connections, so only two run at a time.
_transfer_semaphore = threading.Semaphore(2)


class XetDownloader:
    """Downloads the files of one pull. After one has failed, it leaves the others to HTTP where that is possible."""

    def __init__(self, settings: Settings, requested: bool) -> None:
        self._settings = settings
        self._enabled = requested

    def fetch(self, transfer: Transfer, weights: PinnedWeights, destination: Path) -> bool:
        """Download and verify the file. Return False if the caller has to download it over HTTP instead."""
        file = transfer.file
        staging_directory = get_staging_directory(destination)

        def should_use_xet() -> bool:
            # Xet cannot resume, and the disk was only checked for the bytes that are missing.
            return file.size > MAX_HTTP_FILE_SIZE or (
                self._enabled and not any(read_received_counts(destination, file.size))
            )

        if not should_use_xet():
            return False
        with _transfer_semaphore:
            if transfer.cancelled.is_set() or not should_use_xet():
                return False
            make_shared_directory(staging_directory)
            try:
                failure = self._download(transfer, weights, staging_directory)
                if not failure and not matches_file(staging_directory / file.path_in_repo, file):
                    failure = "delivered a file that does not match its checksum"
                if not failure:
                    (staging_directory / file.path_in_repo).replace(destination)
                elif not transfer.cancelled.is_set():
                    self._enabled = False
                    transfer.report(MessageEvent(f"{file.label}: Xet {failure}; falling back to HTTP", warning=True))
                return not failure
            finally:
                remove_tree(staging_directory)

    def _download(self, transfer: Transfer, weights: PinnedWeights, staging_directory: Path) -> str | None:
        """Run the child process, and return why it failed, or None."""
        arguments = (
            weights.repo_id,
            weights.repo_type,
            str(weights.commit),
            transfer.file.path_in_repo,
            str(staging_directory),
        )
        stall_seconds = 4 * self._settings.download_timeout
        with subprocess.Popen(
            (sys.executable, "-c", CHILD_SCRIPT, *arguments),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",  # `python -c` imports from its working directory.
        ) as child:
            written_bytes = 0
            last_progress_time = time.monotonic()
            while child.poll() is None:
                current_bytes = _count_written_bytes(staging_directory)
                if current_bytes != written_bytes:
                    written_bytes = current_bytes
                    last_progress_time = time.monotonic()
                    transfer.on_progress(written_bytes)
                if transfer.cancelled.wait(0.1) or time.monotonic() - last_progress_time > stall_seconds:
                    child.kill()
                    return f"wrote nothing for {stall_seconds:g}s"
            return f"failed with exit code {child.returncode}" if child.returncode else None


def get_staging_directory(destination: Path) -> Path:
    """Return the directory into which Xet downloads the file for `destination`."""
    return destination.with_name(f"{destination.name}.tt-model.xet")


def _count_written_bytes(staging_directory: Path) -> int:
    """Return the size of the allocated blocks, because Xet writes into a sparse file."""
    with suppress_and_log(OSError):
        return sum(path.lstat().st_blocks * 512 for path in staging_directory.rglob("*"))
    return 0
