"""The helper of an exported pod, as processes on a directory that represents its volume."""

import json
import socket
import sys

from support import factories
from support.processes import Process, wait_until
from support.pulls import read_files
from ttmodel.export.formats.pod_plan import make_plan
from ttmodel.launch.workload import CACHE_MOUNT_POINTS
from ttmodel.manifest.file import File
from ttmodel.manifest.model import WeightsRef
from ttmodel.manifest.pins import PinnedWeights
from ttmodel.utils import resources

# Listens once the file in argv[2] exists, and has no /health.
SERVER = """
import http.server, os, sys, time
print("booting", flush=True)
while not os.path.exists(sys.argv[2]): time.sleep(0.02)
http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), http.server.BaseHTTPRequestHandler).serve_forever()
"""


def commit_pinned_weights(hub, files):
    """Commit the files as weights, and return an entry for `Contents.weights`."""
    repo = hub.ensure_repo("lab/weights")
    commit, entries = (
        repo.commit(files, replace=True),
        tuple(File.from_bytes(path, data) for path, data in files.items()),
    )
    return WeightsRef(repo.id), PinnedWeights(repo.id, "model", commit, entries)


class Volume:
    """`cache` is the compile cache's directory in the latest plan."""

    def __init__(self, parent, hub):
        self.directory, self._parent, self._hub, self._processes = parent / "volume", parent, hub, []

    def plan(self, deployment="chat", key="key", **changes):
        """Write and return a plan. Without a container, the server's paths are those on the volume."""
        workload, cache = factories.build_workload(factories.make_document()), f"caches/{key}"
        locations = [f"{cache}/{name}" for name in (*CACHE_MOUNT_POINTS, "persistent/data")]
        directories = {str(self.directory / location): location for location in locations}
        pod_contents = factories.make_pod_contents(
            workload.manifest, cache=cache, cache_directories=directories, **changes
        )
        plan = json.loads(make_plan(workload, pod_contents, deployment)) | {"mounted_at": str(self.directory / "hub")}
        self.cache = self.directory / cache
        if plan["published"]:
            plan["published"]["folders"] = {name: str(self.cache / name) for name in CACHE_MOUNT_POINTS}
        self.write_plan(plan)
        return plan

    def write_plan(self, plan):
        (self._parent / "plan").write_text(json.dumps(plan))

    def start_helper(self, *arguments, **env):
        argv = [sys.executable, "-IB", resources.get_resource_directory("images") / "in_pod", *arguments]
        self._processes.append(Process(argv, self._parent / f"run-{len(self._processes)}", env=env, cwd=self._parent))
        return self._processes[-1]

    def prepare(self, home="home", **env):
        """Start the init container of a pod."""
        return self.start_helper(
            "prepare", "plan", self.directory, self._parent / home, HF_ENDPOINT=self._hub.url, **env
        )

    def start_server(self):
        """Start the server of a pod. It responds at its `port` once `listen()` has been called."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        signal = self._parent / f"listen-{len(self._processes)}"
        server = self.start_helper("boot", self.cache / "boot", port, sys.executable, "-c", SERVER, port, signal)
        server.port, server.listen = port, signal.touch
        return server

    def start_warm_server(self):
        """Start a server, and return it once the cache is warm."""
        server = self.start_server()
        server.listen()
        server.wait_for("booting")
        wait_until((self.cache / "boot/warm").exists)
        return server

    def read_weights(self, home="home"):
        """Return the files of the only snapshot that a pod sees."""
        [snapshot] = (self._parent / home).glob("hub/*/snapshots/*")
        return read_files(snapshot)

    def close(self):
        for process in self._processes:
            process.kill()
