"""The isolated environment of one command-line test: a Hub, a home, a host and a package."""

import functools
import itertools
import json
import os
import random
import secrets
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import httpx2

from support import hosts, manifests
from support.engine import remove_test_resources
from support.hub import Hub, collect_files
from support.images import Image, write_image
from support.manifests import LABEL, MANIFEST
from support.processes import Process
from support.repos import Repo

CLI_PATH = Path(sys.executable).with_name("tt-model")


@dataclass(frozen=True)
class Weights:
    """`files` is {path: bytes} of what a pull must fetch: the commit `pin`, less the `ignored` file.

    `main` has moved on to a commit with another config.json and another first shard.
    """

    id: str
    repo: Repo
    pin: str
    files: dict
    ignored: str


@dataclass(frozen=True)
class Package:
    """A staged package; once published, it also has its `repo` on the Hub and its `commit`."""

    id: str
    directory: Path
    manifest: dict
    image: Image
    repo: Repo | None = None
    commit: str | None = None


class CliEnvironment:
    """`id` is ORG/NAME of a package that no other environment has, and `name` is its NAME.

    `hub`, `home` and `host` (four P150s) are private; `engine` is a shared `docker.DockerClient`.
    `env` is the whole environment of the commands, and may be edited. They run in `cwd`.
    """

    def __init__(self, directory, engine, engine_env):
        self.directory = directory
        self.engine = engine
        self.name = f"tiny-{secrets.token_hex(5)}"
        self.id = f"acme/{self.name}"
        self._numbers = itertools.count(1)
        self._processes = []
        self.cwd = directory / "cwd"
        self.cwd.mkdir(parents=True)
        self.hub = Hub(directory / "hub").start()
        self.env = {
            "PATH": os.pathsep.join([str(CLI_PATH.parent), os.environ["PATH"]]),
            "LANG": "C.UTF-8",
            "COLUMNS": "200",
            "HF_ENDPOINT": self.hub.url,
            "TT_MODEL_SPECS": str(Path(__file__).with_name("empty_catalogue.json")),
            **engine_env,
        }
        self.create_home()
        self.create_host("p150", 4)

    def create_home(self):
        """Switch to an empty home, and return it."""
        self.home = self._allocate_path("home")
        self.home.mkdir()
        self.env["HOME"] = str(self.home)
        return self.home

    def create_host(self, machine, boards=None, **options):
        """Switch to another recorded host, and return it. The arguments are those of `record_host`."""
        self.host = hosts.record_host(self._allocate_path("host"), machine, boards, **options)
        self.env["TT_MODEL_HOST_ROOT"] = str(self.host.root)
        return self.host

    @functools.cached_property
    def weights(self):
        """The Weights that every package of this environment pins."""
        generate_bytes = random.Random(self.name).randbytes
        first, ignored = "model-00001-of-00002.safetensors", "original/consolidated.pth"
        files = {
            "config.json": b'{"model_type": "tiny"}',
            first: generate_bytes(300_000),
            "model-00002-of-00002.safetensors": generate_bytes(200_000),
            "tokenizer/vocab.json": b'{"hello": 0}',
        }
        repo = self.hub.ensure_repo(f"lab/{self.name}-weights")
        pin = repo.commit(files | {ignored: generate_bytes(100_000)})
        repo.commit({"config.json": '{"model_type": "later"}', first: generate_bytes(300_000)})
        return Weights(repo.id, repo, pin, files, ignored)

    @property
    def snapshot(self):
        """The directory of the pinned weights in this home's Hugging Face cache."""
        repo = "models--" + self.weights.id.replace("/", "--")
        return self.home / ".cache/huggingface/hub" / repo / "snapshots" / self.weights.pin

    def stage(
        self, *, version=1, shape="skopeo", kind="vllm-plugin", env=None, layers=(), top=None, edit=None, id=None
    ):
        """Write a package into a new directory, and return the Package.

        Images of two `version`s differ in the top layer, which holds /etc/version and `top`, and lies on `layers`.
        `env` is the server's (see `fake_server` for what it can script). `edit(manifest)` changes the manifest
        in place. The name in a custom `id` must start with `self.name`, so that `close` finds its resources.
        """
        repo_id = id or self.id
        name = repo_id.partition("/")[2]
        assert name.startswith(self.name), f"{name} does not start with {self.name}"
        arch, profiles = manifests.get_hardware(kind)
        label_values = {"repo": repo_id, "weights": self.weights.id, "arch": arch, "kind": kind}
        label_values["profiles"] = ",".join(profile["name"] for profile in profiles)
        labels = {LABEL: name} | {f"{LABEL}.{key}": value for key, value in label_values.items()}
        directory = self._allocate_path("staged")
        layers = [*layers, {"/etc/version": str(version), **(top or {})}]
        image = write_image(directory / "image", name, shape=shape, layers=layers, labels=labels, identity=name)

        weights = manifests.make_weights_entry(self.weights.id, self.weights.pin, ["original/*"])
        manifest = manifests.make_manifest_document(repo_id, image, weights, kind=kind, env=env)
        if edit:
            edit(manifest)
        (directory / MANIFEST).write_text(json.dumps(manifest, indent=2))
        (directory / "README.md").write_text(f"# {name}\n")
        (directory / "requirements.lock").write_text("stand-in==1.0\n")
        (directory / "code").mkdir()
        (directory / "code" / "model.py").write_text(f"VERSION = {version!r}\n")
        return Package(repo_id, directory, manifest, image)

    def publish(self, *, branch="main", **options):
        """Stage a package with `stage`'s options, commit it to the Hub, and return the Package."""
        staged = self.stage(**options)
        kind = options.get("kind", "vllm-plugin")
        arch, profiles = manifests.get_hardware(kind)
        labels = {
            "tt-model-cache",
            "tt-model-container",
            arch,
            kind,
            *(profile["hardware"] for profile in profiles),
        }
        repo = self.hub.ensure_repo(staged.id, labels=sorted(labels))
        commit = repo.commit(collect_files(staged.directory), branch=branch, replace=True)
        return Package(staged.id, staged.directory, staged.manifest, staged.image, repo, commit)

    def start(self, *args, env=None, stdin="", program=CLI_PATH):
        """Start `tt-model`, or another program, and return the Process. `env` extends `self.env`."""
        env = self.env | {key: str(value) for key, value in (env or {}).items()}
        process = Process([program, *args], self._allocate_path("run"), env=env, cwd=self.cwd, stdin=stdin)
        self._processes.append(process)
        return process

    def run(self, *args, **options):
        """Run a command that has to succeed, with `start`'s options, and return the Result."""
        result = self.start(*args, **options).wait()
        assert result.code == 0, str(result)
        return result

    def run_expecting_failure(self, *args, **options):
        """Run a command that has to fail cleanly: exit 1 or 2, and no traceback."""
        result = self.start(*args, **options).wait()
        assert result.code in (1, 2), str(result)
        assert "Traceback (most recent call last)" not in result.out + result.err, str(result)
        return result

    def list_containers(self, name=None):
        """Return the package's containers, stopped ones too, oldest first, as docker's Container objects."""
        filters = {"label": f"{LABEL}={name or self.name}"}
        matches = self.engine.containers.list(all=True, filters=filters, ignore_removed=True)
        return sorted(matches, key=lambda container: container.attrs["Created"])

    def get_container(self):
        """Return the package's only running container."""
        running = [container for container in self.list_containers() if container.status == "running"]
        assert len(running) == 1, f"{len(running)} containers are running"
        return running[0]

    def get_server_row(self, package=None, **options):
        """Return the `ps` row of the package's only server. The engine may also run other users' servers."""
        rows = self.run("ps", "--json", **options).json
        (server_row,) = (row for row in rows if row["package"] == (package or self.id))
        return server_row

    def get_endpoint(self, container=None):
        """Return the URL, without /v1, that a container publishes; by default the only running one."""
        ports = (container or self.get_container()).ports.values()
        return f"http://127.0.0.1:{next(bound[0]['HostPort'] for bound in ports if bound)}"

    def inspect(self, path=None, *, container=None):
        """Return the fake server's /inspect response.

        With no path: program, argv, env, uid, gid, groups, nodes, boots, model.
        Of a path inside the container: exists, read, write, symlink, sha256, entries.
        """
        query = f"?path={quote(str(path))}" if path else ""
        return httpx2.get(f"{self.get_endpoint(container)}/inspect{query}", trust_env=False).raise_for_status().json()

    def list_images(self):
        """Return the engine's tags under tt-model/<name>."""
        tags = (tag for image in self.engine.api.images() for tag in image["RepoTags"] or [])
        return sorted(tag for tag in tags if f"/tt-model/{self.name}:" in f"/{tag}")

    def close(self):
        """Kill the started processes, and remove the containers, the images and their staged copies."""
        for process in self._processes:
            process.kill()
        for state in self.directory.glob("home*/.cache/tt-model/_machines/*/stacks/*/state.json"):
            state.unlink()  # Its gateway exits, and restarts no container.
        self.hub.stop()
        remove_test_resources(self.engine, self.name)
        for reservation in self.engine.api.containers(all=True, filters={"label": f"{LABEL}.hold"}):
            if reservation["Labels"][f"{LABEL}.host-root"].startswith(f"{self.directory}/"):
                self.engine.api.remove_container(reservation["Id"])
        for directory in [self.directory / "hub", *self.directory.glob("staged-*")]:
            shutil.rmtree(directory, ignore_errors=True)

    def _allocate_path(self, kind):
        return self.directory / f"{kind}-{next(self._numbers)}"
