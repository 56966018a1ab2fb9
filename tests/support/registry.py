"""Debian's docker-registry on the loopback interface: open, behind a password, or with a token service."""

import base64
import contextlib
import hashlib
import json
import re
import secrets
import socket
import ssl
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import httpx2

from support.processes import wait_until
from support.proxies import serve_in_thread

USER, PASSWORD, IDENTITY_TOKEN = "alice", "wonderland", "an-identity-token"
HTPASSWD = "alice:$2b$04$zAwMb1FWraDZmn60B0j7IO0/AmaoKZP3t8Z6Tjn8OGgUQb2lfvJVe\n"
EMPTY_DIGEST = f"sha256:{hashlib.sha256().hexdigest()}"
LOGIN = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()


class Registry:
    """Listens at `host`. While `expired` is set, the token service issues tokens that the registry rejects.

    With `tls`, the paths of a certificate and its key, it can be used at an `address` outside the loopback.
    """

    def __init__(self, directory, auth=None, address="127.0.0.1", tls=None):
        directory.mkdir()
        self._address, self._tls = address, tls
        self._directory, self._auth, self.expired = directory, auth, False

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            with socket.create_server((self._address, 0)) as probe:
                self.host = f"{self._address}:{probe.getsockname()[1]}"
            storage = {"filesystem": {"rootdirectory": str(self._directory / "data")}}
            config = {"version": "0.1", "storage": storage, "http": {"addr": self.host}, **self._configure_auth(stack)}
            if self._tls:
                config["http"]["tls"] = {"certificate": str(self._tls[0]), "key": str(self._tls[1])}
            (path := self._directory / "config.yml").write_text(json.dumps(config))
            log = stack.enter_context((self._directory / "log").open("w"))
            command = ["docker-registry", "serve", path]
            stack.callback(stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log)).kill)
            wait_until(self._is_listening)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error):
        self._stack.close()

    def write_docker_config(self):
        """Return a directory for DOCKER_CONFIG, as `docker login` writes it."""
        (self._directory / "config.json").write_text(json.dumps({"auths": {self.host: {"auth": LOGIN}}}))
        return self._directory

    def push(self, image, repository, tag):
        login = f"Bearer {self._create_token(f'repository:{repository}:pull,push')}" if self._auth == "token" else None
        with httpx2.Client(headers={"Authorization": login or f"Basic {LOGIN}"}, trust_env=False) as client:
            base = f"http://{self.host}/v2/{repository}"
            for digest in (*image.layers, image.config_digest):
                upload = client.post(f"{base}/blobs/uploads/").raise_for_status().headers["Location"]
                client.put(
                    f"{upload}&digest={digest}", content=image.get_blob_path(digest).read_bytes()
                ).raise_for_status()
            kind = {"Content-Type": "application/vnd.oci.image.manifest.v1+json"}
            manifest = image.get_blob_path(image.manifest_digest).read_bytes()
            client.put(f"{base}/manifests/{tag}", content=manifest, headers=kind).raise_for_status()

    def _is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex((self._address, int(self.host.partition(":")[2]))) == 0

    def _configure_auth(self, stack):
        if self._auth == "password":
            (self._directory / "htpasswd").write_text(HTPASSWD)
            return {"auth": {"htpasswd": {"realm": "test", "path": str(self._directory / "htpasswd")}}}
        if self._auth != "token":
            return {}
        self._certificate, self._key = self._directory / "token.crt", self._directory / "token.key"
        request = "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=tokens"
        command = [*request.split(), "-out", self._certificate, "-keyout", self._key]
        subprocess.run(command, check=True, capture_output=True)
        server = stack.enter_context(serve_in_thread(ThreadingHTTPServer(("127.0.0.1", 0), _TokenService)))
        server.token = self._create_token
        realm, bundle = f"http://127.0.0.1:{server.server_address[1]}/token", str(self._certificate)
        return {"auth": {"token": {"realm": realm, "service": "test", "issuer": "test", "rootcertbundle": bundle}}}

    def _create_token(self, scope):
        """Return a JWT that grants `scope`, or nothing for None."""
        kind, name, actions = (scope or "repository:none:pull").split(":")
        chain = [base64.b64encode(ssl.PEM_cert_to_DER_cert(self._certificate.read_text())).decode()]
        claims = {"iss": "test", "aud": "test", "sub": USER, "nbf": 0, "jti": secrets.token_hex(8)}
        claims["exp"] = 1 if self.expired else int(time.time()) + 600
        claims["access"] = [{"type": kind, "name": name, "actions": actions.split(",")}]
        text = b".".join(
            _encode_base64url(json.dumps(part).encode()) for part in ({"alg": "RS256", "x5c": chain}, claims)
        )
        signature = subprocess.check_output(["openssl", "dgst", "-sha256", "-sign", self._key], input=text)
        return (text + b"." + _encode_base64url(signature)).decode()


class _TokenService(BaseHTTPRequestHandler):
    def do_GET(self):
        is_authenticated = self.headers["Authorization"] == f"Basic {LOGIN}"
        self._send_token(parse_qs(urlsplit(self.path).query)["scope"][0] if is_authenticated else None)

    def do_POST(self):
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        is_authenticated = (form["grant_type"], form["refresh_token"]) == (["refresh_token"], [IDENTITY_TOKEN])
        self._send_token(form["scope"][0] if is_authenticated else None)

    def _send_token(self, scope):
        token = self.server.token(scope)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"token": token}).encode())

    def log_message(self, *args):
        pass


def _encode_base64url(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=")


@contextlib.contextmanager
def run_registry_proxy(registry):
    """A reverse proxy at `host`. It rejects a body above `max_body_size`, and everything but HEAD with a `denial`.

    Like hosted registries, it lists tags in pages, of `tags_per_page`. Like ECR, it rejects a write to an existing
    tag that matches `immutable_tags`, and an empty blob if `refuses_empty_blobs`. Like Docker Hub, it rejects a GET of
    a manifest with 429 if `is_pull_limit_reached`.
    """
    with serve_in_thread(ThreadingHTTPServer(("127.0.0.1", 0), _ProxyHandler)) as server:
        server.behind, server.host = registry.host, f"127.0.0.1:{server.server_address[1]}"
        server.max_body_size, server.denial, server.methods = float("inf"), None, []
        server.tags_per_page = 100
        server.immutable_tags = None
        server.refuses_empty_blobs = False
        server.is_pull_limit_reached = False
        server.request_gate = RequestGate()
        yield server


class RequestGate:
    """Delays one request, so that a test can run another command in between."""

    def __init__(self):
        self._pattern = None
        self._arrived = threading.Event()
        self._released = threading.Event()

    def handle_request(self, method, path):
        if self._pattern and re.search(self._pattern, f"{method} {path}"):
            self._pattern = None
            self._arrived.set()
            self._released.wait(120)

    @contextlib.contextmanager
    def delay_request(self, pattern, start_command):
        """Yield the result of `start_command` once its first request that matches `pattern` is waiting."""
        self._pattern = pattern
        process = start_command()
        try:
            assert self._arrived.wait(60), f"no request matched {pattern}"
            yield process
        finally:
            self._released.set()


class _ProxyHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        proxy, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        proxy.methods.append(self.command)
        proxy.request_gate.handle_request(self.command, self.path)
        rejection = self._find_rejection(body)
        if rejection:
            response = rejection
        elif len(body) > proxy.max_body_size:
            response = httpx2.Response(413)
        elif proxy.denial:
            response = httpx2.Response(403, json={"errors": [{"code": "DENIED", "message": proxy.denial}]})
        else:
            url, headers = f"http://{proxy.behind}{self.path}", list(self.headers.items())
            response = httpx2.request(self.command, url, headers=headers, content=body, trust_env=False, verify=False)
            if response.is_success and urlsplit(self.path).path.endswith("/tags/list"):
                response = self._paginate_tags(response.json())
        self.send_response(response.status_code)
        for name, value in response.headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else response.content)

    do_HEAD = do_POST = do_PUT = do_PATCH = do_GET

    def _find_rejection(self, body):
        proxy = self.server
        tag = self.path.partition("/manifests/")[2]
        if self.command == "GET" and tag and proxy.is_pull_limit_reached:
            error = {"code": "TOOMANYREQUESTS", "message": "You have reached your unauthenticated pull rate limit."}
            headers = {"ratelimit-limit": "100;w=21600", "ratelimit-remaining": "0;w=21600"}
            return httpx2.Response(429, headers=headers, json={"errors": [error]})
        if self.command != "PUT":
            return None
        if proxy.refuses_empty_blobs and self.path.endswith(EMPTY_DIGEST) and not body:
            return httpx2.Response(400, json={"errors": [{"code": "BLOB_UPLOAD_INVALID"}]})
        if proxy.immutable_tags and ":" not in tag and tag and re.fullmatch(proxy.immutable_tags, tag):
            headers = {"Accept": self.headers["Content-Type"]}
            if httpx2.head(f"http://{proxy.behind}{self.path}", headers=headers, trust_env=False).is_success:
                error = {"code": "TAG_INVALID", "message": f"The tag '{tag}' exists, and the repository is immutable."}
                return httpx2.Response(400, json={"errors": [error]})
        return None

    def _paginate_tags(self, listing):
        """The registry gets the query too, which changes nothing: the page starts after `last` either way."""
        address, count = urlsplit(self.path), self.server.tags_per_page
        rest = [tag for tag in sorted(listing["tags"] or ()) if tag > parse_qs(address.query).get("last", [""])[0]]
        link = {"Link": f'<{address.path}?last={rest[count - 1]}>; rel="next"'} if rest[count:] else {}
        return httpx2.Response(200, headers=link, json=listing | {"tags": rest[:count]})

    def log_message(self, *args):
        pass
