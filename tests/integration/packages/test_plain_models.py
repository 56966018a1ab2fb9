"""Hub models without a manifest: resolution, image selection, and the package commands."""

import json
import os

import pytest
from support.fake_server import RESPONSE_TEXT
from support.images import write_image
from support.registry import Registry
from support.stacks import Stack

CONFIG = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_size": 64, "num_attention_heads": 8}


class CpuHost:
    """A host without an accelerator, whose default images are in a loopback registry."""

    def __init__(self, cli, registry):
        self.cli = cli
        self.registry = registry
        self.repo = cli.hub.ensure_repo(cli.id)
        cli.create_host("cpu")
        cli.env |= {"HTTPS_PROXY": cli.hub.url, "NO_PROXY": "127.0.0.1"}  # No request reaches a public host.
        self.create_home()

    def create_home(self):
        config = self.cli.create_home() / ".config/tt-model/config.yaml"
        config.parent.mkdir(parents=True)
        config.write_text(
            json.dumps({"images": {name: self.get_image_reference(name) for name in ("vllm-cpu", "llama-cpp")}})
        )

    def get_image_reference(self, tag):
        return f"{self.registry.host}/vendor/{self.cli.name}:{tag}"

    def commit(self, repo=None, **config):
        files = {"config.json": json.dumps(CONFIG | config), "tokenizer.json": "{}", "pytorch_model.bin": os.urandom(9)}
        return (repo or self.repo).commit(files | {"model.safetensors": os.urandom(1000)})

    def _write_image(self, mark, shape):
        directory = self.cli.directory / f"staged-{os.urandom(4).hex()}"
        name = self.cli.name
        return write_image(directory, name, shape=shape, env={"MARK": mark}, identity=name)

    def push_image(self, tag, mark=None):
        self.registry.push(self._write_image(mark or tag, "skopeo"), f"vendor/{self.cli.name}", tag)
        return self.get_image_reference(tag)

    def build_image(self, tag, mark=None):
        image = self._write_image(mark or tag, "classic")
        image.load(self.cli.engine)
        self.cli.engine.api.tag(image.tag, *self.get_image_reference(tag).rsplit(":", 1))
        self.cli.engine.api.remove_image(image.tag)
        return self.get_image_reference(tag)

    def serve(self, *options, target=None):
        """Start and stop a server. Return the `MARK` variable of its image and the commit of its weights."""
        self.cli.run("serve", target or self.cli.id, *options)
        server_info = self.cli.inspect()
        self.cli.run("stop", self.cli.id)
        return server_info["env"]["MARK"], server_info["argv"][server_info["argv"].index("--revision") + 1]


@pytest.fixture
def cpu_host(cli, tmp_path):
    with Registry(tmp_path / "registry") as registry:
        yield CpuHost(cli, registry)


@pytest.mark.smoke
def test_a_model_is_served_in_the_default_image_and_then_works_offline(cli, cpu_host):
    commit = cpu_host.commit()
    cpu_host.push_image("vllm-cpu")
    for page in (
        f"hf.co/{cli.id}",
        f"https://huggingface.co/{cli.id}/tree/{commit}",
        f"{cli.hub.url}/{cli.id}",
    ):
        assert cli.run("info", page, "--json").json["revision"] == commit
    assert "Results" not in cli.run("info", cli.id).out
    assert cli.run("list", "--json").json == []
    assert cli.run("serve", cli.id, "--json").json["model"] == cli.id
    assert not list(cli.home.rglob("pytorch_model.bin"))
    cli.hub.stop()
    assert cli.run("chat", cli.name, stdin="Hello").out.strip() == RESPONSE_TEXT


def test_an_update_keeps_the_image_unless_overridden_and_rolls_back(cli, cpu_host):
    first = cpu_host.commit()
    custom_image = cpu_host.push_image("custom")
    cli.run("pull", cli.id, "--with-weights", "--image", custom_image)
    cpu_host.push_image("custom", mark="moved")
    second = cpu_host.commit()
    cli.run("pull", cli.id)
    assert cpu_host.serve("--image", custom_image) == ("custom", second)
    assert "Up to date" in cli.run("pull", cli.id).out
    cli.run("rollback")
    assert cpu_host.serve() == ("custom", first)
    cli.run("pull", cli.id, "--image", custom_image)
    assert cpu_host.serve() == ("moved", second)


def test_a_local_image_is_copied_only_for_export_and_keeps_its_tag(cli, cpu_host):
    commit = cpu_host.commit()
    custom_image = cpu_host.build_image("custom")
    assert cpu_host.serve("--image", custom_image) == ("custom", commit)
    assert not list(cli.home.glob(".cache/tt-model/_blobs/*"))
    cli.run("save", cli.id, "--with-weights", "--with-cache", "-o", "model.tar")
    assert "warm compile cache" in cli.run("serve", cli.id).err
    cli.run("stop", cli.id)
    cli.run("rm", cli.id)
    assert cli.engine.images.get(custom_image).tags == [custom_image]

    cli.engine.images.remove(custom_image)
    cpu_host.create_home()
    cli.run("load", "model.tar", "--with-cache")
    cli.run("verify", cli.id)
    assert "warm compile cache" in cli.run("serve", cli.id).err


def test_a_rebuilt_tag_is_detected(cli, cpu_host):
    cpu_host.commit()
    cpu_host.serve("--image", cpu_host.build_image("custom"))
    assert cpu_host.serve("--image", cpu_host.build_image("custom", mark="again"))[0] == "again"


def test_a_push_needs_a_separate_repo_and_creates_a_regular_package(cli, cpu_host):
    commit = cpu_host.commit()
    cli.env |= {"HF_TOKEN": cli.hub.create_token(), "HF_HUB_DISABLE_XET": "1"}
    custom_image = cpu_host.build_image("custom")
    cpu_host.serve("--image", custom_image)
    assert "--repo" in cli.run_expecting_failure("push", cli.id).err
    assert "a repository of its own" in cli.run_expecting_failure("push", cli.id, "--repo", cli.id).err
    mirror = f"{cli.id}-mirror"
    cli.run("push", cli.id, "--repo", mirror)
    cli.run("rm", cli.id)
    cli.engine.images.remove(custom_image)
    cpu_host.create_home()
    cli.run("serve", mirror)
    assert (cli.inspect()["env"]["MARK"], commit in cli.inspect()["argv"]) == ("custom", True)


def test_an_update_keeps_the_quantisation_until_another_is_requested(cli, cpu_host):
    def publish_gguf_files():
        cpu_host.repo.commit({f"Chat-{name}.gguf": b"GGUF" + os.urandom(100) for name in ("Q4_K_M", "Q8_0")})

    def get_allow_patterns():
        return cli.run("info", cli.id, "--manifest").json["weights"]["allow_patterns"]

    publish_gguf_files()
    cpu_host.push_image("llama-cpp")
    cli.run("pull", f"{cli.id}:q8_0", "--with-weights")
    publish_gguf_files()
    cli.run("pull", cli.id)
    assert get_allow_patterns() == ["Chat-Q8_0.gguf"]
    assert "not the quantisation" in cli.run_expecting_failure("rm", f"{cli.id}:Q4_K_M").err
    cli.run("serve", f"https://huggingface.co/{cli.id}/blob/main/Chat-Q4_K_M.gguf", env={"TT_MODEL_API_KEY": "sesame"})
    assert get_allow_patterns() == ["Chat-Q4_K_M.gguf"]
    cli.run("restart")
    assert "already running" in cli.run("serve", env={"TT_MODEL_API_KEY": "sesame"}).err
    assert cli.inspect()["env"]["LLAMA_API_KEY"] == "sesame"


def test_a_fine_tune_needs_a_base_runtime_with_the_same_shape(cli, cpu_host):
    base = cli.hub.ensure_repo(f"{cli.id}-base")
    weights = {"repo_id": base.id, "revision": cpu_host.commit(base)}
    package = cli.publish(
        id=f"{cli.id}-package",
        kind="vllm",
        env={"MARK": "base-runtime"},
        edit=lambda manifest: manifest.update(weights=weights),
    )
    cpu_host.commit(hidden_size=128)
    assert "hidden_size" in cli.run_expecting_failure("pull", cli.id, "--runtime", package.id).err
    commit = cpu_host.commit()
    assert cpu_host.serve("--runtime", package.id) == ("base-runtime", commit)
    assert [row["id"] for row in cli.run("list", "--json").json] == [cli.id]
    cpu_host.commit(hidden_size=128)
    assert "hidden_size" in cli.run_expecting_failure("pull", cli.id).err


def test_a_model_stays_plain_when_its_repo_gains_a_manifest(cli, cpu_host):
    cpu_host.commit()
    cli.run("pull", cli.id, "--image", cpu_host.push_image("custom"))
    manifest = json.dumps(cli.stage(kind="vllm").manifest)
    cpu_host.repo.commit({"tt_kernel_manifest.json": manifest})
    cli.run("pull", cli.id)
    assert cli.run("info", cli.id, "--manifest").json["extensions"]["plain"]["image"] == cpu_host.get_image_reference(
        "custom"
    )


def test_without_a_runtime_packages_are_only_suggested(cli, cpu_host):
    cpu_host.commit()
    cli.create_host("p150", 1)
    cli.hub.ensure_repo("stranger/serves-it", labels=["tt-model-container", f"base_model:{cli.id}"]).commit({"a": ""})
    assert (
        "TT_MODEL_SPECS"
        in cli.run_expecting_failure("serve", cli.id, env={"TT_MODEL_SPECS": cli.cwd / "none.json"}).err
    )
    stderr = cli.run_expecting_failure("serve", cli.id).err
    assert all(fragment in stderr for fragment in ("stranger/serves-it", "--image", "tt-model init"))
    assert cli.list_containers() == []


def test_a_package_rejects_image_and_runtime_unless_they_follow_dashes(cli):
    cli.publish()
    assert "is a package" in cli.run_expecting_failure("serve", cli.id, "--image", "x").err
    cli.publish(kind="http-server", id=f"{cli.id}-custom")
    assert "is a package" in cli.run_expecting_failure("serve", f"{cli.id}-custom", "--runtime", "onnx", "--print").err
    assert cli.run("serve", f"{cli.id}-custom", "--print", "--", "--runtime", "onnx").out.endswith("--runtime onnx\n")


def test_a_stack_locks_the_image_and_the_weights_of_each_model(cli, cpu_host):
    commit = cpu_host.commit()
    cpu_host.push_image("vllm-cpu")
    stack = Stack(cli).write(
        builtin={"profile": None}, custom={"profile": None, "image": cpu_host.push_image("custom")}
    )
    stack.run_up()
    assert "Nothing has changed" in stack.run_up().out
    cli.run("down", stack.name)
    for tag in ("vllm-cpu", "custom"):
        cpu_host.push_image(tag, mark="moved")
    newer = cpu_host.commit()
    cpu_host.create_home()
    assert {model["revision"] for model in stack.run_up("--json").json["models"]} == {commit}
    assert (stack.get_env_values("builtin", "MARK"), stack.get_env_values("custom", "MARK")) == (
        ["vllm-cpu"],
        ["custom"],
    )
    assert {model["revision"] for model in stack.run_up("--update", "--json").json["models"]} == {newer}
    assert (stack.get_env_values("builtin", "MARK"), stack.get_env_values("custom", "MARK")) == (
        ["vllm-cpu"],
        ["moved"],
    )


def test_a_local_image_is_copied_again_when_its_blobs_are_missing(cli, cpu_host):
    cpu_host.commit()
    cli.run("pull", cli.id, "--with-weights", "--image", cpu_host.build_image("custom"))
    for blob in cli.home.glob(".cache/tt-model/_blobs/*"):
        blob.unlink()
    cli.run_expecting_failure("verify", cli.id)
    cli.run("verify", cli.id, "--repair")
    cli.run("verify", cli.id)


def test_the_image_is_changed_without_the_hub(cli, cpu_host):
    commit = cpu_host.commit()
    cli.run("pull", cli.id, "--with-weights", "--image", cpu_host.push_image("first"))
    cli.hub.stop()
    assert cpu_host.serve("--image", cpu_host.build_image("second")) == ("second", commit)


@pytest.mark.parametrize("flag", ["--trust-remote-code", "--trust_remote", "--trust-remote-code=true"])
def test_a_base_runtime_command_does_not_trust_a_fine_tunes_code(cli, cpu_host, flag):
    base = cli.hub.ensure_repo(f"{cli.id}-base")
    weights = {"repo_id": base.id, "revision": cpu_host.commit(base)}
    cpu_host.commit(auto_map={"AutoConfig": "a.A"})

    def prepare_serve_command(command):
        def edit_manifest(manifest):
            manifest["weights"] = weights
            manifest["container"]["runtime"]["command"] = command

        package = cli.publish(id=f"{cli.id}-package", kind="http-server", edit=edit_manifest)
        return "serve", cli.id, "--runtime", package.id, "--force", "--print"

    assert "--trust" not in cli.run(*prepare_serve_command(["vllm", "serve", base.id, flag])).out
    assert (
        "--image" in cli.run_expecting_failure(*prepare_serve_command(["sh", "-c", f"vllm serve {base.id} {flag}"])).err
    )


def test_a_card_only_commit_preserves_the_rollback_target(cli, cpu_host):
    cpu_host.push_image("vllm-cpu")
    commits = []
    for change in (cpu_host.commit, cpu_host.commit, lambda: cpu_host.repo.commit({"README.md": "A better card."})):
        commits.append(change())
        cli.run("pull", cli.id)
    (listed,) = cli.run("list", "--json").json
    assert (listed["revision"], listed["previous_revision"]) == (commits[2], commits[0])
