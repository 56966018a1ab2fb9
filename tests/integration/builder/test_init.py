import json

import pytest
import yaml


@pytest.mark.smoke
def test_init_pins_the_weights_links_a_schema_and_overwrites_nothing(cli):
    cli.env["HF_TOKEN"] = cli.hub.create_token("alice")
    init_json = cli.run("init", cli.weights.id, "--out", "new", "--json").json
    path = cli.cwd / "new/tt-model.yaml"
    main_commit = cli.weights.repo.branches["main"]
    assert init_json == {"file": "new/tt-model.yaml", "weights": cli.weights.id, "revision": main_commit}
    text = path.read_text()
    recipe = yaml.safe_load(text)
    assert (recipe["repo"], recipe["weights"]["revision"]) == (f"alice/{cli.name}-weights-p150", main_commit)
    schema_path = path.parent / text.splitlines()[0].removeprefix("# yaml-language-server: $schema=")
    assert "weights" in json.loads(schema_path.read_text())["properties"]

    assert (
        "already exists" in cli.run_expecting_failure("init", f"{cli.weights.id}@{cli.weights.pin}", "--out", path).err
    )
    assert path.read_text() == text


def test_init_creates_a_llama_cpp_recipe_for_gguf_weights(cli):
    cli.hub.ensure_repo("lab/Chat-GGUF").commit({"Chat-Q8_0.gguf": b"GGUF"})
    cli.run("init", "https://huggingface.co/lab/Chat-GGUF", "--hardware", "cpu")
    assert yaml.safe_load((cli.cwd / "tt-model.yaml").read_text())["kind"] == "llama-cpp"
    assert cli.run("validate", "--json").json[0]["problems"] == []


def test_gguf_weights_do_not_select_vllm_on_other_hardware(cli):
    cli.hub.ensure_repo("lab/Chat-GGUF").commit({"Chat-Q8_0.gguf": b"GGUF"})
    recipe, stderr = init_recipe(cli, "lab/Chat-GGUF")
    assert recipe["kind"] == "http-server"
    assert "For llama.cpp, set --hardware" in stderr


def test_init_writes_nothing_for_missing_weights(cli):
    assert "lab/absent is not on the Hub" in cli.run_expecting_failure("init", "lab/absent").err
    assert list(cli.cwd.iterdir()) == []


def init_recipe(cli, *args):
    """Run `init` with `args` and validate the recipe. Return the recipe and the stderr of `init`."""
    stderr = cli.run("init", *args).err
    cli.run("validate")
    return yaml.safe_load((cli.cwd / "tt-model.yaml").read_text()), stderr


def test_onnx_weights_get_a_dockerfile_recipe_with_their_task_and_license(cli):
    card = "---\nlicense: mit\npipeline_tag: feature-extraction\n---\n"
    cli.hub.ensure_repo("lab/Embed").commit({"README.md": card, "onnx/model.onnx": b"onnx"})
    recipe, stderr = init_recipe(cli, "lab/Embed", "--hardware", "cpu")
    assert (recipe["kind"], recipe["source"]) == ("http-server", {"dockerfile": "Dockerfile"})
    assert (recipe["card"]["license"], recipe["card"]["pipeline_tag"]) == ({"id": "mit"}, "feature-extraction")
    assert "vLLM cannot read" in stderr
    assert "still have to write" in stderr


def test_the_port_is_read_from_the_last_dockerfile_stage(cli):
    (cli.cwd / "Dockerfile").write_text("FROM a AS first\nEXPOSE 1\nfrom b\nexpose 8123/tcp 53/udp\n")
    recipe, stderr = init_recipe(cli, "--kind", "http-server")
    assert (recipe["name"], recipe["extensions"]) == ("cwd-p150", {"port": 8123})
    assert "weights" not in recipe
    assert recipe["source"] == {"dockerfile": "Dockerfile"}
    assert stderr == ""


def test_the_port_is_read_from_the_image(cli, base_image):
    container = cli.engine.containers.create(base_image, ["true"])
    try:
        container.commit(f"tt-model/{cli.name}-own", "1", changes="EXPOSE 8123")
    finally:
        container.remove()
    image = f"tt-model/{cli.name}-own:1"
    recipe, _ = init_recipe(cli, "--from-image", image, "--hardware", "cpu")
    assert (recipe["source"], recipe["extensions"]) == ({"base_image": image}, {"port": 8123})


def test_an_image_can_be_named_without_an_engine(cli):
    cli.env["DOCKER_HOST"] = f"unix://{cli.cwd}/absent"
    recipe, _ = init_recipe(cli, cli.weights.id, "--kind", "http-server", "--from-image", "acme/server:1")
    assert (recipe["kind"], recipe["source"]) == ("http-server", {"base_image": "acme/server:1"})


def test_gated_weights_still_get_a_recipe(cli):
    cli.hub.ensure_repo("lab/Gated", gated=True).commit(
        {"README.md": "---\nlicense: mit\n---\n", "model.safetensors": b"x"}
    )
    recipe, stderr = init_recipe(cli, "lab/Gated")
    assert "license" not in recipe["card"]
    assert "is gated" in stderr


@pytest.mark.parametrize(
    ("args", "expected_message"),
    [
        ((), "needs WEIGHTS"),
        (("--kind", "vllm-plugin", "--from-image", "a"), "needs WEIGHTS"),
        (("lab/Model", "--kind", "http"), "http-server"),
        (("lab/Model", "--kind", "vllm-plugin", "--hardware", "cpu"), "needs Tenstorrent chips"),
        (("lab/Model", "--kind", "llama-cpp"), "--from-image"),
        (("lab/Model", "--from-image", "Not an image"), "is not the name of an image"),
    ],
)
def test_invalid_options_are_rejected_before_any_hub_request(cli, args, expected_message):
    result = cli.run_expecting_failure("init", *args)
    assert result.code == 2
    assert expected_message in result.err
    assert cli.hub.requests == []
    assert list(cli.cwd.iterdir()) == []
