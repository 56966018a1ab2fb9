"""The loopback Hub's Xet storage: directories that the real hf_xet reads and writes through `local://` endpoints.

hf_xet locks such a directory, so each client gets one of its own. It runs in a child process, which keeps its threads,
its signal handler and its log out of the test process.
"""

import secrets
import shutil
import subprocess
import sys

UPLOAD_SCRIPT = """
import hf_xet, sys
with hf_xet.XetSession().new_upload_commit(endpoint=sys.argv[1]) as commit:
    upload = commit.start_upload_file(sys.argv[2])
print(upload.result().xet_info.hash)
"""
DOWNLOAD_SCRIPT = """
import hf_xet, sys
with hf_xet.XetSession().new_file_download_group(endpoint=sys.argv[1]) as group:
    group.start_download_file(hf_xet.XetFileInfo(sys.argv[2], int(sys.argv[3])), sys.argv[4])
"""


class XetStorage:
    def __init__(self, directory):
        self._directory = directory
        self._content_directory = directory / "content"
        self._upload_directories = []
        self._hashes = {}

    def add_file(self, path):
        """Store the file at `path`, which is named after its content, and return its Xet hash."""
        if path not in self._hashes:
            self._hashes[path] = self._run_script(UPLOAD_SCRIPT, f"local://{self._content_directory}", path).strip()
        return self._hashes[path]

    def create_read_endpoint(self):
        return f"local://{shutil.copytree(self._content_directory, self._get_unused_path())}"

    def create_write_endpoint(self):
        self._upload_directories.append(self._get_unused_path())
        return f"local://{self._upload_directories[-1]}"

    def extract_upload(self, xet_hash, size):
        """Return the path of a file that a client has uploaded, or None."""
        for directory in reversed(self._upload_directories):
            output_path = self._get_unused_path()
            try:
                endpoint = f"local://{shutil.copytree(directory, self._get_unused_path())}"
                self._run_script(DOWNLOAD_SCRIPT, endpoint, xet_hash, size, output_path)
            except FileNotFoundError, subprocess.CalledProcessError:
                continue
            return output_path
        return None

    def _get_unused_path(self):
        return self._directory / secrets.token_hex(8)

    def _run_script(self, script, *arguments):
        command = [sys.executable, "-c", script, *map(str, arguments)]
        env = {"HF_XET_CACHE": str(self._directory / "cache"), "HF_XET_TELEMETRY_ENABLED": "0"}
        return subprocess.run(command, env=env, check=True, capture_output=True, text=True).stdout
