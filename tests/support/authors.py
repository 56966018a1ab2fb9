"""Test helpers for package authors: a recipe, Git repositories, and what `package` staged."""

import json
import subprocess
import tarfile
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import yaml

from support.manifests import MANIFEST

BUILD_TIMEOUT_SECONDS = 1800


class Author:
    """A recipe on a base image. `recipe` may be edited before each build."""

    def __init__(self, cli, base_image):
        self.cli = cli
        self.file = cli.directory / "my recipes" / "tt-model.yaml"
        self.code = self.file.parent / "model" / "net.py"
        self.code.parent.mkdir(parents=True)
        self.code.write_text("LAYERS = 36\n")
        self.staged = cli.cwd / "build" / cli.name
        self.work_directory = self.staged.with_name(f".{cli.name}.work")
        self.env = {}
        self.recipe = {
            "repo": cli.id,
            "name": cli.name,
            "weights": cli.weights.id,
            "kind": "vllm",
            "arch": "cpu",
            "source": {"base_image": base_image, "code": ["model"]},
            "serve": {"hardware": "cpu"},
        }

    def save(self):
        self.file.write_text(yaml.safe_dump(self.recipe))
        return self.file

    def package(self, *args, env=None):
        result = self.cli.start("package", self.save(), *args, env=self.env | (env or {})).wait(BUILD_TIMEOUT_SECONDS)
        assert result.code == 0, str(result)
        return result

    def package_expecting_failure(self, env=None):
        result = self.cli.start("package", self.save(), env=self.env | (env or {})).wait(BUILD_TIMEOUT_SECONDS)
        assert result.code == 1 and "Traceback (most recent call last)" not in result.err, str(result)
        return result.err

    @property
    def manifest(self):
        return json.loads((self.staged / MANIFEST).read_text())

    def get_blob_path(self, digest):
        return self.staged / "image/blobs/sha256" / digest.removeprefix("sha256:")

    @property
    def layers(self):
        listing = json.loads(self.get_blob_path(self.manifest["extensions"]["image"]["manifest_digest"]).read_text())
        return [self.get_blob_path(layer["digest"]) for layer in listing["layers"]]


def read_layer_files(layer):
    """Return {path: bytes} of the regular files in `layer`."""
    with tarfile.open(layer) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive if member.isfile()}


def write_files(root, files):
    """Write `files` under `root`. Text that starts with `#!` is made executable."""
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
        if text.startswith("#!"):
            (root / name).chmod(0o755)
    return root


def run_git(directory, *arguments):
    settings = ("user.name=test", "user.email=", "init.defaultBranch=main", "protocol.file.allow=always")
    command = ["git", "-C", directory, *(argument for setting in settings for argument in ("-c", setting)), *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def commit_files(directory, files, tag=None):
    """Write the files, commit the whole directory, and return the commit id."""
    write_files(directory, files)
    run_git(directory, "init")
    run_git(directory, "add", "--all")
    run_git(directory, "commit", "--allow-empty", "--message", "change")
    if tag:
        run_git(directory, "tag", "--annotate", "--message", tag, tag)
    return run_git(directory, "rev-parse", "HEAD")


MESSAGE_SERVER = """\
import json, os, signal, socket, sys

from word import WORD

signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
body = json.dumps({"word": WORD, "cwd": os.getcwd(), "argv": sys.argv[1:]}).encode()
server = socket.create_server(("", int(sys.argv[1])))
while True:
    with server.accept()[0] as connection:
        if connection.recv(65536):
            connection.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\n" + body)
"""


class ServerAuthor(Author):
    """A recipe without weights, whose server responds to every GET with a message from its code."""

    def __init__(self, cli, base_image):
        super().__init__(cli, base_image)
        self.directory = write_files(self.file.parent, {"model/server.py": MESSAGE_SERVER})
        self.set_message("one")
        del self.recipe["weights"]
        self.recipe |= {"kind": "http-server", "runtime": {"command": ["python3", "model/server.py", "{port}"]}}

    def set_message(self, message):
        write_files(self.directory, {"model/word.py": f"WORD = {message!r}\n"})

    def fetch_response(self):
        with closing(HTTPConnection(urlsplit(self.cli.get_endpoint()).netloc, timeout=5)) as connection:
            connection.request("GET", "/")
            return json.load(connection.getresponse())
