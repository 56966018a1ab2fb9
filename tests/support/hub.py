"""A Hugging Face Hub on the loopback interface, which the real client can download from and upload to."""

import secrets
import subprocess
import threading
import time
from collections import Counter

from support.hub_faults import UNLIMITED, BitFlip, FaultQueue, RateLimiter, Stall, Status, Truncate
from support.hub_server import Server
from support.repos import Repo, collect_files

__all__ = ["UNLIMITED", "BitFlip", "Hub", "Stall", "Status", "Truncate", "collect_files", "create_certificate"]


class Hub:
    """Serves from `start()` to `stop()`, or inside `with`, and keeps its blobs in `directory`.

    `tls` is (certificate file, key file), for both 127.0.0.1 (the Hub) and localhost (its CDN).

    To read:
        url            the value for HF_ENDPOINT
        requests       every `hub_server.Request`, in order
        sent_bytes     bytes written to sockets, by the blob's sha256; `total()` for all
    To set at any time:
        page_size      entries in a page of a listing
        ignore_range   respond to a Range request with the whole file
        link_lifetime  seconds for which a new CDN link works
        on_send        called as (blob, its bytes sent so far) after every 64 KiB, on the sending thread
        on_write       called with each POST, PUT or DELETE before it is handled; it may raise a `HubHttpError`
        after_commit   called after each commit; it may raise a `HubHttpError` to simulate a timeout
        revoked        tokens that are rejected, also for public repositories
        private_quota  False rejects large files in private repositories
        repo_defaults  `Repo`'s options for each repository that is created from now on
    """

    def __init__(self, directory, *, tls=None):
        directory.mkdir(parents=True, exist_ok=True)
        self.repos = {}
        self.users = {}
        self.requests = []
        self.sent_bytes = Counter()
        self.faults = FaultQueue()
        self.page_size = 1000
        self.ignore_range = False
        self.link_lifetime = UNLIMITED
        self.on_send = None
        self.on_write = self.after_commit = None
        self.revoked = set()
        self.private_quota = True
        self.repo_defaults = {}
        self.uploads = {}
        self.throttle()
        self._directory = directory
        self._tls = tls
        self._links = {}
        self._lock = threading.Lock()
        self._server = None
        self._port = 0

    def start(self):
        """Listen; after a `stop`, at the same address as before."""
        self._server = Server(self, self._port, self._tls)
        self._port = self._server.server_address[1]
        scheme = "https" if self._tls else "http"
        self.url = f"{scheme}://127.0.0.1:{self._port}"
        self.cdn_url = f"{scheme}://localhost:{self._port}"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def stop(self):
        """Drop every connection and refuse new ones, as in an outage."""
        if self._server:
            self._server.shutdown()
            self._server.server_close()
            self._server = None

    __enter__ = start

    def __exit__(self, *error):
        self.stop()

    def ensure_repo(self, repo_id, **options):
        """Return the repository `repo_id`, which is created with `Repo`'s `options` if it is missing."""
        return self.repos.setdefault(repo_id.lower(), Repo(repo_id, self._directory, **(self.repo_defaults | options)))

    def create_token(self, user="alice"):
        """Return a new valid token. Add it to a repository's `allowed` to grant access."""
        token = f"hf_{secrets.token_hex(17)}"
        self.users[token] = user
        return token

    def throttle(self, *, total=None, connection=None, latency=0.0):
        """Limit bytes a second (`total`, per `connection`) and delay each request. The defaults remove all limits."""
        self.rate_limiter = RateLimiter(total)
        self.connection_rate = connection
        self.latency = latency

    def inject_fault(self, target, fault, *, times=1):
        """Queue a BitFlip, Truncate, Stall or Status, and return the QueuedFault.

        A Blob, or a glob over paths in repositories ("*.safetensors"), matches the GETs that carry the
        content. A glob with a leading slash ("/api/*") matches any request by its URL's path.
        `faults.clear()` empties the queue.
        """
        return self.faults.add(target, fault, times)

    def expire_links(self):
        """Make every CDN link issued so far respond with 403."""
        self._links.clear()

    def reset_log(self):
        """Empty `requests` and `sent_bytes`."""
        with self._lock:
            self.requests.clear()
            self.sent_bytes.clear()

    def get_temporary_path(self):
        return self._directory / f"body-{secrets.token_hex(8)}"

    def sign(self, file, blob, only_range):
        """Like the real Hub, this signs a link for the range that was requested, if one was."""
        signature = secrets.token_hex(8)
        self._links[signature] = (time.monotonic() + self.link_lifetime, (file, blob, only_range))
        return signature

    def get_signed_content(self, signature):
        expires, content = self._links.get(signature, (0, None))
        return content if time.monotonic() < expires else None

    def count_sent_bytes(self, blob, size):
        with self._lock:
            self.sent_bytes[blob.sha256] += size
            return self.sent_bytes[blob.sha256]


def create_certificate(directory):
    """Return a self-signed (certificate file, key file) for `Hub(tls=...)`. Clients trust the first as their CA."""
    files = directory / "hub.crt", directory / "hub.key"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=hub"
    names = "subjectAltName=IP:127.0.0.1,DNS:localhost"
    command = [*request.split(), "-addext", names, "-out", files[0], "-keyout", files[1]]
    subprocess.run(command, check=True, capture_output=True)
    return files
