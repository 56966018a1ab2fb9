"""Serves the host's wheel directories and `file://` indexes to a build, on the loopback interface.

Such a directory can contain gigabytes while pip needs only a few files, so it is not copied into the build
context. Builds share the host's network. Only the files in a shared directory and the files that its pages
link to are served. All URLs start with a random path, which the build reads from a secret.
"""

import html
import io
import os
import re
import secrets
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote, unquote, urljoin, urlsplit

from ttmodel.errors import suppress_and_log
from ttmodel.manifest.file import BYTES_TYPE

_LINK = re.compile(r"""\bhref\s*=\s*(["'])(.*?)\1""", re.IGNORECASE)


class LocalIndex:
    """An HTTP server for shared local paths. It starts when the first path is shared."""

    def __init__(self) -> None:
        self._prefix = "/" + secrets.token_urlsafe(16)
        self._shared_paths: set[Path] = set()
        self._linked_paths: set[Path] = set()
        self._server: ThreadingHTTPServer | None = None

    def close(self) -> None:
        """Stop the server, if it was started."""
        if self._server:
            self._server.shutdown()
            self._server.server_close()

    @property
    def is_running(self) -> bool:
        return self._server is not None

    def add_path(self, path: Path) -> str:
        """Serve the directory or file `path`, and return its URL for a build."""
        path = Path(os.path.normpath(path.absolute()))
        self._shared_paths.add(path)
        return self._get_url(path) + ("/" if path.is_dir() else "")

    def _get_url(self, path: Path) -> str:
        if self._server is None:
            self._server = ThreadingHTTPServer(("127.0.0.1", 0), self._create_handler_class())
            threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return f"http://127.0.0.1:{self._server.server_port}{self._prefix}{quote(os.fsencode(path))}"

    def _find_content(self, request: str) -> bytes | Path | None:
        """Return the page or file to send, or None if the request is not for a shared file."""
        name = unquote(urlsplit(request).path, errors="surrogateescape")
        if not name.startswith(self._prefix + "/"):
            return None
        path = Path(os.path.normpath(name.removeprefix(self._prefix)))
        if path not in self._linked_paths and self._shared_paths.isdisjoint((path, *path.parents)):
            return None
        if not path.is_dir():
            if not path.is_file():
                return None
            return self._render_page(path) if path.suffix in (".html", ".htm") else path
        files = sorted(child for child in path.iterdir() if child.is_file())
        links = "".join(f'<a href="{self._get_url(file)}">{html.escape(file.name)}</a>\n' for file in files)
        if path / "index.html" in files:
            return self._render_page(path / "index.html") + links.encode(errors="replace")
        return f"<!DOCTYPE html>\n{links}".encode(errors="replace")

    def _render_page(self, page: Path) -> bytes:
        """Return an index's page, with its links to local files turned into links to this server."""

        def rewrite_link(match: re.Match[str]) -> str:
            url = urlsplit(urljoin(page.as_uri(), html.unescape(match[2])))
            if url.scheme != "file":
                return match[0]
            target = Path(os.path.normpath(unquote(url.path)))
            self._linked_paths |= {target, Path(f"{target}.metadata")}
            fragment = f"#{html.escape(url.fragment)}" if url.fragment else ""
            return f'href="{self._get_url(target)}{fragment}"'

        return _LINK.sub(rewrite_link, page.read_text(encoding="utf-8", errors="replace")).encode()

    def _create_handler_class(self) -> type[SimpleHTTPRequestHandler]:
        find_content = self._find_content

        class Handler(SimpleHTTPRequestHandler):
            def handle(self) -> None:
                # The build itself reports a file that is unreadable or incomplete. pip may also disconnect.
                with suppress_and_log(OSError):
                    super().handle()

            def send_head(self) -> BinaryIO | None:
                """Start the response to GET or HEAD, and return its body."""
                content = find_content(self.path)
                if content is None:
                    self.send_error(404)
                    return None
                is_page = isinstance(content, bytes)
                body = io.BytesIO(content) if isinstance(content, bytes) else content.open("rb")
                self.send_response(200)
                self.send_header("Content-Type", "text/html; charset=utf-8" if is_page else BYTES_TYPE)
                self.send_header("Content-Length", str(body.seek(0, os.SEEK_END)))
                self.end_headers()
                body.seek(0)
                return body

            def log_message(self, format: str, *args: object) -> None:
                """Do not print requests."""

        return Handler
