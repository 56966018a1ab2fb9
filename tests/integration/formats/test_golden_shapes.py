"""Results, events, labels and stored records keep every key and its type. They may gain keys.

`PIN_NEW_KEYS=1 pytest tests/integration/formats` adds new keys to the golden files, and removes none.
"""

import hashlib
import json
import os
import re
import threading
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
import yaml
from support.authors import Author
from support.forked import ForkingCliEnvironment
from support.manifests import LABEL
from support.model_server import AS_VLLM
from support.stacks import Stack, find_free_port

DIRECTORY = Path(__file__).parent
TYPE_NAMES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "integer", float: "number"}

# Paths in the store. `hash(TEXT)` stands for the first 32 digits of the SHA-256 of TEXT.
HASHED_PATHS = (
    "_locks/hash({package}).lock",
    "_locks/hash({container}).lock",
    "_locks/hash({blob_digest}).lock",
    "_locks/hash({cache_path}).lock",
    "_locks/hash(restart {package} first).lock",
    "_locks/hash(stack {machine} of-{name}).lock",
    "_locks/hash(devices).lock",
    "_locks/hash(trust policy).lock",
    "_locks/hash(an archive is being read).lock",
    "_boots/hash({package} p150).json",
    "_unfinished/hash({package}).json",
    "_machines/{machine}/servers/hash({container})/ready.json",
    "_downloads/hash({hub_cache})/hash({weights_directory} {shard_digest})/hash({weights_commit} {shard}).json",
)


def read_golden(name):
    """Parse the golden file `name`.json in this directory."""
    return json.loads((DIRECTORY / f"{name}.json").read_text())


def write_golden(name, document):
    (DIRECTORY / f"{name}.json").write_text(json.dumps(document, indent=1, sort_keys=True) + "\n")


def mask_identifiers(text):
    """Replace the package name, the uid and the hashes, which differ between runs."""
    text = re.sub(r"tiny-[0-9a-f]{10}", "<name>", text)
    text = re.sub(r"--u\d+\b", "--u<uid>", text)
    text = re.sub(r"--reset-\d+$", "--reset-<pid>", text)
    return re.sub(r"\b[0-9a-f]{8,}\b", lambda match: f"<hex{len(match[0])}>", text)


def collect_shape(value, path="$"):
    """Return a set with `PATH: TYPE` for `value` and for each value in it. An array's items share one path."""
    shape = {f"{path}: {TYPE_NAMES.get(type(value), 'null')}"}
    if isinstance(value, dict):
        for key, child in value.items():
            shape |= collect_shape(child, f"{path}.{mask_identifiers(key)}")
    if isinstance(value, list):
        for child in value:
            shape |= collect_shape(child, f"{path}[]")
    return shape


def find_missing_keys(document, expected_shape):
    """List the entries of `expected_shape` that `document` lacks. A pinned null matches any type."""
    shape = collect_shape(document)
    shape |= {entry.removesuffix("integer") + "number" for entry in shape if entry.endswith(": integer")}
    shape |= {entry.rpartition(": ")[0] + ": null" for entry in shape}
    return sorted(set(expected_shape) - shape)


def hash_text(text):
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def get_machine_name():
    machine_id = Path("/etc/machine-id")
    identity = machine_id.read_text().strip() if machine_id.exists() else ""
    return hash_text(identity or os.uname().nodename)[:12]


class Recorder:
    """`documents` maps a name to a JSON value: a result, or a list of the events or records of one kind."""

    def __init__(self, cli):
        self.cli = cli
        self.documents = {}
        cli.env |= {"TT_MODEL_PROGRESS": "ndjson", "HF_TOKEN": cli.hub.create_token(), "HF_HUB_DISABLE_XET": "1"}

    def run_command(self, name, *arguments, exit_code=0, **options):
        """Run a command with --json, and store its result under `name`."""
        result = self.cli.start(*arguments, "--json", **options).wait()
        assert result.code == exit_code, str(result)
        for line in result.err.splitlines():
            if line.startswith('{"event"'):
                event = json.loads(line)
                self.add_document(f"event {event['event']}", event)
        self.documents[f"result of {name}"] = result.json
        return result.json

    def add_document(self, name, document):
        self.documents.setdefault(name, []).append(document)

    def add_labels(self, name, container):
        labels = {key: value for key, value in container.labels.items() if key.startswith(LABEL)}
        for key in (f"{LABEL}.request", f"{LABEL}.settings"):
            labels[key] = json.loads(labels[key])
        self.documents[f"labels of {name}"] = labels

    def add_stored_files(self, pattern="**/*"):
        """Add the name of each file in the store that matches `pattern`, and the content of each JSON record."""
        store = self.cli.home / ".cache/tt-model"
        names = self.documents.setdefault("files in the store", {})
        for path in sorted(store.glob(pattern)):
            name = mask_identifiers(str(path.relative_to(store)))
            if path.name.startswith((".", "process-")) or "/snapshots/" in name or not path.is_file():
                continue
            names[name] = True
            if path.suffix == ".json" and not name.startswith("pulled/"):
                self.add_document(f"record {name}", json.loads(path.read_text()))
        self.add_hashed_paths(store)

    def add_hashed_paths(self, store):
        """Add each template of HASHED_PATHS whose file exists in `store`."""
        cli = self.cli
        shard = "model-00001-of-00002.safetensors"
        values = {
            "package": cli.id,
            "name": cli.name,
            "container": f"tt-model-acme--{cli.name}--p150--first--u{os.getuid()}",
            "machine": get_machine_name(),
            "hub_cache": cli.snapshot.parents[2].resolve(),
            "weights_directory": cli.snapshot.parents[1].name,
            "weights_commit": cli.weights.pin,
            "shard": shard,
            "shard_digest": f"sha256:{hashlib.sha256(cli.weights.files[shard]).hexdigest()}",
        }
        candidates = [{"blob_digest": f"sha256:{path.name}", "cache_path": ""} for path in store.glob("_blobs/*")]
        candidates += [{"blob_digest": "", "cache_path": path} for path in store.glob("_caches/*")]
        for template in HASHED_PATHS:
            for candidate in candidates:
                path = re.sub(
                    r"hash\((.*?)\)", lambda match: hash_text(match[1]), template.format(**values, **candidate)
                )
                if (store / path).exists():
                    self.documents.setdefault("hashed paths in the store", {})[template] = True

    @contextmanager
    def watch_containers(self):
        """Add the name and the labels of each container that is created in the block, however briefly it exists."""
        filters = {"type": "container", "event": "create", "label": f"{LABEL}.host-root={self.cli.host.root}"}
        events = self.cli.engine.events(decode=True, filters=filters)

        def read_events():
            for event in events:
                attributes = event["Actor"]["Attributes"]
                label_names = [name for name in attributes if name.startswith(LABEL)]
                self.documents[f"container {mask_identifiers(attributes['name'])}"] = dict.fromkeys(label_names, "")

        thread = threading.Thread(target=read_events)
        thread.start()
        try:
            yield
        finally:
            events.close()
            thread.join()


def record_server_commands(recorder, base_image):
    cli = recorder.cli
    run_command = recorder.run_command
    cli.publish()
    run_command("version", "version")
    run_command("search", "search", cli.name)
    run_command("info of a remote package", "info", cli.id)
    run_command("pull --dry-run", "pull", cli.id, "--with-weights", "--dry-run")
    cli.start("pull", cli.id, "--with-weights", die_at=("os.symlink", "snapshots")).wait()
    run_command("list with an unfinished pull", "list")
    recorder.add_stored_files("_unfinished/*")
    run_command("pull", "pull", cli.id, "--with-weights")
    run_command("profiles", "profiles", cli.id)
    run_command("serve --print", "serve", cli.id, "--print")
    options = ["--profile", "p150", "--name", "first", "--port", find_free_port(), "--device-id", "0", "--force"]
    options += ["--env", "MODE=fast", "--env", "PASSWORD", "--online", "--restart", "--no-weights"]
    options += ["--no-published-cache", "--follow", "--seed", "7"]
    run_command("serve", "serve", cli.id, *options, env={"PASSWORD": "secret"})
    recorder.add_labels("a server", cli.get_container())
    rows = run_command("ps", "ps")
    recorder.documents["result of ps"] = [row for row in rows if row["package"] == cli.id]
    cli.publish(version=2, env={"STAND_IN_SIGTERM": "ignore"})
    run_command("outdated", "outdated")
    run_command("pull --dry-run of an update", "pull", cli.id, "--dry-run")
    run_command("pull --all --dry-run", "pull", "--all", "--dry-run")
    run_command("pull --all", "pull", "--all")
    run_command("restart", "restart", cli.id, "--name", "first")
    recorder.add_labels("a restarted server", cli.get_container())
    recorder.add_stored_files()
    run_command("list", "list")
    run_command("df", "df")
    run_command("cache list", "cache", "list")
    run_command("stop", "stop", cli.id, "--timeout", "1")
    recorder.add_stored_files()
    run_command("rollback", "rollback", cli.id)
    run_command("rm --previous", "rm", cli.id, "--previous")
    run_command("rm --keep-cache", "rm", cli.id, "--keep-cache")
    run_command("cache prune --dry-run", "cache", "prune", "--include-weights", "--dry-run")
    run_command("cache prune", "cache", "prune", "--include-weights")


def record_distribution_commands(recorder, base_image):
    cli = recorder.cli
    run_command = recorder.run_command
    run_command("trust keygen", "trust", "keygen", "author", env={"TT_MODEL_KEY_PASSWORD": ""})
    release = ["--tag", "1.0.0", "--message", "First release", "--sign", "author.key", "--public"]
    run_command("push", "push", cli.stage().directory, *release)
    cli.run("trust", "add", "author.pub", "--for", "acme/*")
    run_command("trust list", "trust", "list")
    run_command("versions", "versions", cli.id)
    run_command("serve --detach", "serve", cli.id, "--detach")
    cli.run("serve", cli.id)
    cli.run("stop", cli.id)
    run_command("push --with-cache", "push", cli.id, "--with-cache", "--sign", "author.key")
    run_command("info of a signed package", "info", cli.id)
    run_command("verify", "verify", cli.id)
    run_command("cache export", "cache", "export", "-o", "cache.tar", "--sign", "author.key")
    run_command("save", "save", "-o", "package.tar", "--with-weights", "--with-cache", "--sign", "author.key")
    run_command("info of an archive", "info", "./package.tar")
    run_command("verify of an archive", "verify", "./package.tar")
    recorder.add_stored_files()
    cli.create_home()
    run_command("load", "load", "package.tar", "--with-cache")
    run_command("cache import", "cache", "import", "cache.tar", "--force")
    recorder.add_stored_files()
    shard = cli.snapshot / "model-00001-of-00002.safetensors"
    shard.resolve().unlink()
    run_command("verify of a damaged package", "verify", cli.id, exit_code=1)
    run_command("verify --repair", "verify", cli.id, "--repair")
    cli.create_home()
    cli.run("serve", cli.id)
    recorder.add_stored_files()
    cli.run("stop", cli.id)
    run_command("rm --all", "rm", "--all", "--yes", "--include-weights")


def record_evaluation_commands(recorder, base_image):
    cli = recorder.cli
    run_command = recorder.run_command
    staged = cli.stage(top=AS_VLLM).directory
    cli.run("serve", staged)
    sweep = ["--isl", "40,4093", "--osl", "16", "--users", "1", "--requests", "2"]
    baseline = run_command("bench", "bench", staged, *sweep)
    slow_row = {
        key: value * 1000 if key.endswith(("_ms", "e2el_s")) else value for key, value in baseline["rows"][0].items()
    }
    slow_row |= {key: 0.001 for key in slow_row if "tok_s" in key}
    (cli.cwd / "baseline.json").write_text(json.dumps(baseline | {"rows": [slow_row]}))
    run_command("bench --compare", "bench", staged, *sweep, "--compare", "baseline.json")
    (cli.cwd / "scores.json").write_text('{"results": {"gsm8k": {"exact_match,none": 0.25}}}')
    run_command("qualify", "qualify", staged, "--out", "evidence", "--scores", "scores.json")
    run_command("verify of evidence", "verify", "./evidence")
    run_command("info with results", "info", staged)


def record_stack_commands(recorder, base_image):
    cli = recorder.cli
    run_command = recorder.run_command
    cli.publish()
    stack = Stack(cli).write({"api_keys": "keys.txt"}, chat={})
    stack.file.with_name("keys.txt").write_text("secret\n")
    run_command("up --dry-run", "up", "-f", stack.file, "--dry-run")
    run_command("up", "up", "-f", stack.file)
    recorder.add_labels("a replica", cli.get_container())
    rows = run_command("ps of a stack", "ps")
    recorder.documents["result of ps of a stack"] = [row for row in rows if row["stack"] == stack.name]
    recorder.add_stored_files()
    recorder.documents["tt-stack.lock"] = yaml.safe_load(stack.lock.read_text())
    run_command("down", "down", "-f", stack.file)


def record_author_commands(recorder, base_image):
    cli = recorder.cli
    run_command = recorder.run_command
    run_command("init", "init", cli.weights.id, "--out", "new")
    (cli.cwd / "invalid.yaml").write_text("name: example\nunknown_key: 1\n")
    run_command("validate", "validate", "invalid.yaml", exit_code=1)
    run_command("package", "package", Author(cli, base_image).save())
    cli.host.record_device_user(0)
    recorder.documents["result of doctor"] = cli.start("doctor", "--json").wait().json
    recorder.add_stored_files()


SCENARIOS = {
    "server": record_server_commands,
    "distribution": record_distribution_commands,
    "evaluation": record_evaluation_commands,
    "stack": record_stack_commands,
    "author": record_author_commands,
}


def run_scenario(name, directory, engine, engine_variables, base_image):
    """Run the scenario `name` in a new CLI environment under `directory`, and return its documents."""
    with closing(ForkingCliEnvironment(directory, engine, engine_variables)) as cli:
        recorder = Recorder(cli)
        with recorder.watch_containers():
            SCENARIOS[name](recorder, base_image)
    return recorder.documents


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_documents_keep_pinned_keys_and_types(scenario, tmp_path, engine, engine_variables, base_image):
    documents = run_scenario(scenario, tmp_path, engine, engine_variables, base_image)
    expected_shapes = read_golden(f"shapes_{scenario}")
    missing_keys = {name: find_missing_keys(documents.get(name), shape) for name, shape in expected_shapes.items()}
    assert {name: keys for name, keys in missing_keys.items() if keys} == {}

    if os.environ.get("PIN_NEW_KEYS"):
        write_golden(f"shapes_{scenario}", {name: sorted(collect_shape(value)) for name, value in documents.items()})
    else:
        assert expected_shapes
