"""Image layers as files on disk, and the two that make the system's Python and the fake server runnable."""

import functools
import gzip
import hashlib
import io
import json
import re
import secrets
import shutil
import subprocess
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from filelock import FileLock

PYTHON = Path("/usr/bin/python3")
FAKE_SERVER = Path(__file__).with_name("fake_server.py")
CACHE = Path(__file__).parents[2] / ".pytest_cache" / "base-layers"

# Run by the system's Python: compiles the modules that the fake server needs, and prints their paths.
# Without OpenSSL, which would be a third of the image, hashlib uses its built-in hashes.
COLLECT_SCRIPT = """
import sys
sys.modules["_hashlib"] = None
sys.path.insert(0, sys.argv[1])
import fake_server, hashlib, hmac, json, os, runpy, site, importlib.util
import encodings.ascii, encodings.idna, encodings.latin_1, encodings.unicode_escape
stdlib = os.path.dirname(os.__file__)
found = {getattr(module, "__file__", None) or "" for module in list(sys.modules.values())}
import py_compile
files = {}
for index, file in enumerate(sorted(file for file in found if file.startswith(stdlib))):
    if file.endswith(".py"):
        mode = py_compile.PycInvalidationMode.UNCHECKED_HASH
        files[file + "c"] = py_compile.compile(file, f"{sys.argv[2]}/{index}", invalidation_mode=mode)
    else:
        files[file] = file
print(json.dumps({"stdlib": stdlib, "files": files}))
"""


@dataclass(frozen=True)
class Link:
    """A symbolic link, as a layer's content."""

    target: str


@dataclass(frozen=True)
class Layer:
    """One layer, plain and gzipped. Each file is named by its sha256."""

    tar: Path
    gzip: Path

    @property
    def diff_id(self):
        return f"sha256:{self.tar.name}"


def make_layer(directory, files, *, level=1):
    """Write {path: bytes, str, Path, Link, or None for a world-writable directory} as a layer in `directory`.

    The same files give the same digests. Every file is executable.
    """
    directory.mkdir(parents=True, exist_ok=True)
    files = {path.lstrip("/"): content for path, content in files.items()}
    parents = {str(parent) for path in files for parent in PurePosixPath(path).parents} - {"."}
    plain, packed = directory / secrets.token_hex(8), directory / secrets.token_hex(8)
    with tarfile.open(plain, "w") as archive:
        for path in sorted(parents | set(files)):
            _add_entry(archive, path, files.get(path), writable=path in files)
    with (
        plain.open("rb") as source,
        packed.open("wb") as file,
        gzip.GzipFile("", "wb", level, file, 0) as sink,
    ):
        shutil.copyfileobj(source, sink, 1 << 20)
    return Layer(_rename_to_hash(plain), _rename_to_hash(packed))


@functools.cache
def get_base_layers():
    """Return the runtime and fake server layers, built once for all processes that share this checkout."""
    recipe = FAKE_SERVER.read_bytes() + Path(__file__).read_bytes() + str(PYTHON.stat().st_mtime_ns).encode()
    directory = CACHE / hashlib.sha256(recipe).hexdigest()[:16]
    directory.mkdir(parents=True, exist_ok=True)
    listing = directory / "layers.json"
    with FileLock(directory / "lock"):
        if not listing.exists():
            listing.write_text(
                json.dumps([[layer.tar.name, layer.gzip.name] for layer in _build_base_layers(directory)])
            )
        return tuple(Layer(directory / tar, directory / packed) for tar, packed in json.loads(listing.read_text()))


def make_standard_library_layer(directory):
    """Return a layer with the rest of Python's library, for programs other than the fake server."""
    root = Path(_read_output(PYTHON, "-c", "import os; print(os.path.dirname(os.__file__))").strip())
    paths = [path for path in (*root.rglob("*.py"), *root.glob("lib-dynload/*.so")) if "test" not in path.parts]
    linked = re.findall(r"(/\S+) \(0x", _read_output("ldd", *root.glob("lib-dynload/*.so")))
    return make_layer(directory, {str(path): path for path in (*paths, *map(Path, linked)) if path.is_file()})


def get_bash_files():
    """Return the files of a layer with /bin/bash."""
    return {path: Path(path) for path in ("/bin/bash", *re.findall(r"(/\S+) \(0x", _read_output("ldd", "/bin/bash")))}


def _build_base_layers(directory):
    with tempfile.TemporaryDirectory() as temporary_directory:
        modules = json.loads(
            _read_output(PYTHON, "-ISB", "-c", COLLECT_SCRIPT, FAKE_SERVER.parent, temporary_directory)
        )
        stdlib = modules["stdlib"]
        runtime = {path: Path(source) for path, source in modules["files"].items()}
        runtime |= {str(PYTHON): PYTHON, "/bin/sh": Path("/bin/sh")}
        for binary in [path for path in runtime if not path.endswith(".pyc")]:
            runtime |= {library: Path(library) for library in re.findall(r"(/\S+) \(0x", _read_output("ldd", binary))}
        runtime |= {
            "/usr/bin/python": Link(PYTHON.name),
            "/etc/passwd": "root:x:0:0:root:/root:/bin/sh\n",
            "/etc/group": "root:x:0:\n",
            "/tmp": None,
            "/home/tt/work": None,
            f"{stdlib}/lib-dynload/.keep": "",
        }
        return make_layer(directory, runtime, level=6), make_layer(directory, _make_program_files(stdlib))


def _make_program_files(stdlib):
    def make_script(program):
        return f"#!{PYTHON}\nimport fake_server\nfake_server.main({program!r})\n"

    return {
        f"{stdlib}/fake_server.py": FAKE_SERVER,
        f"{stdlib}/vllm-0.26.0.dist-info/METADATA": "Name: vllm\nVersion: 0.26.0\n",
        f"{stdlib}/uvicorn.py": make_script("uvicorn"),
        f"{stdlib}/models/common/readiness_check/run_vllm_server.py": make_script("run_vllm_server"),
        "/usr/local/bin/entrypoint": '#!/bin/sh\nexec "$@"\n',
        **{
            f"/usr/local/bin/{program}": make_script(program)
            for program in ("vllm", "llama-server", "http-server", "tt-smi")
        },
    }


def _add_entry(archive, path, content, *, writable):
    entry = tarfile.TarInfo(path)
    entry.mode = 0o755
    if content is None:
        entry.type, entry.mode = tarfile.DIRTYPE, 0o1777 if writable else 0o755
        archive.addfile(entry)
    elif isinstance(content, Link):
        entry.type, entry.linkname = tarfile.SYMTYPE, content.target
        archive.addfile(entry)
    else:
        content = content.encode() if isinstance(content, str) else content
        with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as source:
            entry.size = source.seek(0, io.SEEK_END)
            source.seek(0)
            archive.addfile(entry, source)


def _rename_to_hash(file):
    digest = hashlib.sha256()
    with file.open("rb") as source:
        while chunk := source.read(1 << 20):
            digest.update(chunk)
    return file.replace(file.with_name(digest.hexdigest()))


def _read_output(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
