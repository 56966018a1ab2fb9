"""Builds, checks and saves images with the `docker` client, because BuildKit is not available through the API."""

import os
import re
import shutil
import subprocess
import tempfile
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO

from ttmodel.engine import images
from ttmodel.engine.client import ContainerEngine, classify_engine_error
from ttmodel.errors import BuildError, Error, suppress_and_log
from ttmodel.launch.workload import HOME

EVIDENCE_LINES = 15
CHECK_UID = 61234
"""It owns nothing in an image, like most users who serve it. A rootless engine has only the uids below 65536."""
MAX_VARIABLE_BYTES = 100_000  # Linux does not start a program with a variable of more than 128 KiB.
_OUTPUT = re.compile(r"#(\d+) (?:\d+\.\d+ ?|(ERROR):? )(.*)")
_FIELD = re.compile(r"tt-model: (\S+)")  # The scripts in images/ print this before they handle a recipe field.
_ERROR_LINE = re.compile(r"\berror:|^CMake Error")


@dataclass(frozen=True)
class BaseImage:
    """The image that a build starts from."""

    requested: str
    used: str
    """Either `requested` or its local substitute."""
    id: str
    digest: str | None
    """Its digest in the registry, if it came from one."""


@dataclass(frozen=True)
class BuildRequest:
    """The inputs of one `docker build`."""

    dockerfile: Path
    context: Path
    tag: str
    arguments: Mapping[str, str | None]
    """One without a value is taken from the environment, which keeps it off the command line."""
    secrets: Mapping[str, bytes]
    log: Path
    """The Dockerfile, and a secret that is too long for a variable, are put beside the log."""
    field: str | None = None
    """The recipe's field that names the Dockerfile, if that is the author's."""
    use_cache: bool = True


@dataclass(frozen=True)
class RunResult:
    """The result of a command in a temporary container."""

    output: str
    failure: list[str]
    """The end of the output, if the command failed."""
    not_found: bool = False
    """Whether the image lacks the program."""


def get_local_substitute(reference: str) -> str | None:
    """Return the name of the local image that replaces an unreachable `reference`. A digest has no substitute."""
    if "@" in reference:
        return None
    has_tag = ":" in reference.rpartition("/")[2]  # A colon before the last slash belongs to the registry's port.
    repository = reference
    tag = "latest"
    if has_tag:
        repository, tag = reference.rsplit(":", 1)
    repository = repository.removeprefix("docker.io/").removeprefix("library/")
    return f"tt-model/base-{re.sub('[/:]', '-', repository).lower()}:{tag}"


class ImageBuilder:
    """Runs the `docker` client, which it finds on first use. The constructor raises if the engine cannot build."""

    def __init__(self, engine: ContainerEngine) -> None:
        if engine.info.name != "docker":
            raise BuildError(
                f"Building needs BuildKit, which the {engine.info.name} engine at {engine.address} lacks",
                "Point DOCKER_HOST at Docker 20.10 or later for the build. Any engine can serve the result.",
            )
        self._engine = engine
        # Another builder would not see the engine's images, and would not store the result in the engine.
        self._environ = {name: value for name, value in engine.settings.environ.items() if name != "BUILDX_BUILDER"}
        self._environ |= {"DOCKER_BUILDKIT": "1", "BUILDX_NO_DEFAULT_ATTESTATIONS": "1"}
        self._address = engine.address.replace("http+unix://", "unix://")
        if not engine.docker_context.get("tls"):  # Otherwise the client needs the context for its certificates.
            self._environ.pop("DOCKER_CONTEXT", None)
            self._environ["DOCKER_HOST"] = self._address

    def require_client(self) -> str:
        """Return the path of the client. Raises `BuildError` if no client on PATH can build."""
        return self._client

    def resolve_base_image(self, reference: str, named_by: str) -> BaseImage:
        """Return `reference` if the engine has it or can pull it, and otherwise its local substitute."""
        failure: list[str] = []
        if not images.inspect_image(self._engine, reference):
            failure = _get_last_lines(self._run(self._client, "pull", "--quiet", reference).stdout)
        substitute = get_local_substitute(reference)
        for name in filter(None, (reference, substitute)):
            details = images.inspect_image(self._engine, name)
            if details:
                digests = (repo_digest.partition("@")[2] for repo_digest in details.get("RepoDigests") or ())
                return BaseImage(reference, name, details["Id"], next(digests, None))
        fix = f"Check `{named_by}`, the engine's network and `docker login`, or `docker load` the image."
        if substitute:
            fix += f" Without a registry, `docker import ROOTFS.tar {substitute}` creates a local substitute."
        raise BuildError(f"The base image {reference} is not in the engine and cannot be pulled", fix, failure)

    def build(self, build: BuildRequest, on_field: Callable[[str], None], on_line: Callable[[str], None]) -> None:
        """Run a build. `on_field` receives each recipe field that it starts on, and `on_line` each line of output."""
        # On the host's network, the build can reach the host's proxy and local indexes without firewall rules.
        command = [self._client, "build", "--progress=plain", "--network=host", f"--tag={build.tag}"]
        for name, value in build.arguments.items():
            command.append(f"--build-arg={name}" if value is None else f"--build-arg={name}={value}")
        if not build.use_cache:
            command.append("--no-cache")
        parser = _BuildOutputParser(on_field, on_line)
        # A confined client may not be able to read the directory in which tt-model is installed.
        dockerfile = shutil.copyfile(build.dockerfile, build.log.with_name("Dockerfile"))
        # This replaces the context's `.dockerignore`, which has been applied already.
        dockerfile.with_name("Dockerfile.dockerignore").write_text("# Nothing is ignored.\n")
        with _prepare_secrets(build) as (options, variables), build.log.open("wb", 0) as log:
            command += [*options, f"--file={dockerfile}", str(build.context.absolute())]
            with self._start(command, subprocess.STDOUT, variables) as (process, output):
                for line in output:
                    log.write(line)
                    parser.read(line.decode(errors="replace").rstrip())
        if process.returncode:
            raise parser.create_error(build, is_snap=self._is_snap)

    def run(
        self, name: str, image: str, command: Sequence[str], files: Mapping[str, Path], entrypoint: str | None = None
    ) -> RunResult:
        """Run a command without a network. `files` are mounted only if the engine is local.

        If this is interrupted, the caller must remove the container `name`.
        """
        options = ["--rm", f"--name={name}", "--network=none", f"--user={CHECK_UID}:{CHECK_UID}", "--env=USER=tt"]
        if entrypoint:
            options.append(f"--entrypoint={entrypoint}")
        # As with `serve`, an image without a home directory gets one.
        if f"HOME={HOME}" not in (images.get_image_config(self._engine, image).get("Env") or ()):
            options += [f"--tmpfs={HOME}:exec,mode=1777", f"--env=HOME={HOME}"]
        if self._address.startswith("unix:"):
            for target, source in files.items():
                options.append(f"--mount=type=bind,{_format_source_field(source)},dst={target},readonly")
        result = self._run(self._client, "run", *options, image, *command)
        failure = []
        if result.returncode:
            failure = _get_last_lines(result.stdout) or [f"exit code {result.returncode}"]
        return RunResult(result.stdout, failure, result.returncode == 127)

    @contextmanager
    def save(self, image: str) -> Iterator[IO[bytes]]:
        """Yield the image as a tar stream. If the engine fails, its error is reported instead of the reader's."""
        with tempfile.TemporaryFile() as messages:
            try:
                with self._start([self._client, "save", image], messages) as (_, output):
                    yield output
                    while output.read(1 << 16):
                        continue
            except Error as error:
                messages.seek(0)
                lines = _get_last_lines(messages.read().decode(errors="replace"))
                if lines:
                    raise classify_engine_error("export the image", lines[-1]) from error
                raise

    @property
    def _is_snap(self) -> bool:
        """Each command of a snap is a link to the program `snap`."""
        return Path(self._client).resolve().name == "snap"

    @cached_property
    def _client(self) -> str:
        """Clients before version 23 include BuildKit. Later ones need the buildx plugin."""
        candidates = (shutil.which("docker", path=directory) for directory in os.get_exec_path(self._environ))
        clients = list({os.path.realpath(client): client for client in candidates if client}.values())
        for client in clients:
            with suppress_and_log(OSError):
                result = self._run(client, "version", "--format={{.Client.Version}}")
                version = re.search(r"^v?(\d+)\.", result.stdout, re.MULTILINE)
                if result.returncode or not version:
                    continue
                if 20 <= int(version[1]) < 23 or not self._run(client, "buildx", "version").returncode:
                    return client
        cause = "Building needs the `docker` client, and there is none on PATH"
        if clients:
            cause = f"No installed docker client can run BuildKit (tried {', '.join(clients)})"
        raise BuildError(
            cause,
            "Install the client with its buildx plugin. That is docker-buildx on Debian 13 and Ubuntu, "
            "docker-buildx-plugin from Docker's own repository, and docker.io alone on Debian 12.",
        )

    def _run(self, *command: str) -> subprocess.CompletedProcess[str]:
        with self._start(command, subprocess.STDOUT) as (process, output):
            output_tail = b"".join(deque(output, maxlen=5000))
        return subprocess.CompletedProcess(command, process.returncode, output_tail.decode(errors="replace"))

    @contextmanager
    def _start(
        self, command: Sequence[str], stderr: int | IO[bytes], variables: Mapping[str, str] | None = None
    ) -> Iterator[tuple[subprocess.Popen[bytes], IO[bytes]]]:
        """An interruption kills the client, which makes the engine cancel the client's work."""
        environ = {**self._environ, **(variables or {})}
        with subprocess.Popen(
            command, env=environ, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=stderr
        ) as process:
            assert process.stdout
            try:
                yield process, process.stdout
            except BaseException:
                process.kill()
                raise


class _BuildOutputParser:
    """Parses BuildKit's plain progress output, in which `#N SECONDS TEXT` is a line that step N printed."""

    def __init__(self, on_field: Callable[[str], None], on_line: Callable[[str], None]) -> None:
        self._on_field = on_field
        self._on_line = on_line
        self._last_lines: deque[str] = deque(maxlen=EVIDENCE_LINES)
        self._lines_by_step: dict[str, deque[str]] = defaultdict(lambda: deque(maxlen=EVIDENCE_LINES))
        self._field_by_step: dict[str, str] = {}
        self._first_error_by_step: dict[str, str] = {}
        self._failed_step = ""

    def read(self, line: str) -> None:
        self._last_lines.append(line)
        match = _OUTPUT.fullmatch(line)
        if not match:
            return
        step, error, text = match.groups()
        field = _FIELD.fullmatch(text)
        if error:
            if not self._failed_step:
                self._failed_step = step
        elif field:
            self._field_by_step[step] = field[1]
            self._first_error_by_step.pop(step, None)
            self._lines_by_step[step].clear()
            self._on_field(self._field_by_step[step])
        elif text:
            self._lines_by_step[step].append(text)
            if _ERROR_LINE.search(text):
                self._first_error_by_step.setdefault(step, text)
            self._on_line(text)

    def create_error(self, build: BuildRequest, *, is_snap: bool) -> Error:
        log = build.log
        field = self._field_by_step.get(self._failed_step)
        if field:
            evidence = list(self._lines_by_step[self._failed_step])
            # A parallel compilation continues for a while after its first error.
            first_error = self._first_error_by_step.get(self._failed_step)
            if first_error and first_error not in evidence:
                evidence = [first_error, "…", *evidence]
            return BuildError(f"The build failed at `{field}`", f"Fix that field. The full log is in {log}.", evidence)
        fix = f"The full log is in {log}."
        if is_snap:
            fix += (
                " Docker's snap reads only your home, and no hidden directory in it. Set --out and XDG_CACHE_HOME"
                " to other directories of your home, or install Docker from a distribution's packages."
            )
        evidence = [line for line in self._last_lines if line]
        if not build.field:
            return BuildError("The build failed", fix, evidence)
        step_lines = [
            line
            for line in self._lines_by_step[self._failed_step]
            if not any(line in evidence_line for evidence_line in evidence)
        ]
        return BuildError(f"The build failed at `{build.field}`", fix, [*step_lines, *evidence])


@contextmanager
def _prepare_secrets(build: BuildRequest) -> Iterator[tuple[list[str], dict[str, str]]]:
    """Yield the client's options and variables for the secrets.

    No secret goes to /tmp: the client may have a private one, and a killed build would leave passwords there.
    """
    options = []
    variables = {}
    with ExitStack() as files:
        for number, (name, value) in enumerate(build.secrets.items()):
            if len(value) <= MAX_VARIABLE_BYTES:
                variables[f"BUILD_SECRET_{number}"] = os.fsdecode(value)
                options.append(f"--secret=id={name},env=BUILD_SECRET_{number}")
            else:
                path = build.log.with_name(name)
                files.callback(path.unlink, missing_ok=True)
                path.touch(0o600)
                path.write_bytes(value)
                options.append(f"--secret=id={name},{_format_source_field(path)}")
        yield options, variables


def _format_source_field(path: Path) -> str:
    """Return the `src` field of an option, quoted because the client reads the option as a line of CSV."""
    return '"src=' + str(path.absolute()).replace('"', '""') + '"'


def _get_last_lines(output: str) -> list[str]:
    return [line for line in output.splitlines() if line.strip()][-EVIDENCE_LINES:]
