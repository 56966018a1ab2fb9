"""Run each gpt-oss recipe through `package`, `serve` on a recorded host, and `qualify`.

The image's sources, the weights' commit and the vocabulary's URL are replaced. All other settings are unchanged.
"""

import contextlib
import hashlib
import json
import secrets
import shutil
from pathlib import Path

import pytest
import yaml
from support import model_server
from support.engine import remove_test_resources
from support.engine_proxy import run_engine_proxy
from support.forked import ForkingCliEnvironment
from support.images import write_image
from support.layers import make_standard_library_layer

from ttmodel.utils import resources

VOCABULARY = b"IQ== 0\n"
REQUIRED_FILES = {"config.json": b'{"model_type": "gpt_oss"}', "model-00000-of-00001.safetensors": b"weights"}
REDUNDANT_FILES = {"original/model.safetensors": b"a second copy", "metal/model.bin": b"a third copy"}
REASONING_BUDGET = 4096

# Like vLLM with gpt-oss, it cannot start offline unless the vocabulary is in openai_harmony's cache.
FAKE_VLLM_SCRIPT = f"""#!/usr/bin/python3
import hashlib, os, signal, sys
import model_server
from fake_server import get_flag

url = b"https://openaipublic.blob.core.windows.net/encodings/o200k_base.tiktoken"
with open(os.environ["TIKTOKEN_RS_CACHE_DIR"] + "/" + hashlib.sha1(url).hexdigest(), "rb") as file:
    assert file.read() == {VOCABULARY!r}
signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
model_server.MODEL = get_flag("--served-model-name") or sys.argv[2]
server = model_server.ModelServer(context=int(get_flag("--max-model-len")), address=("", int(get_flag("--port"))))
print("INFO:     Application startup complete.", flush=True)
server.run()
"""
# The modules that the recipes' `verify` statements import from the real images.
MODULES = {
    "model_server.py": Path(model_server.__file__),
    "models/autoports/openai_gpt_oss_120b/tt/generator_vllm.py": "class TTGptOssForCausalLM: ...",
    "models/autoports/openai_gpt_oss_20b/tt/generator_vllm.py": "class TTGptOssForCausalLM: ...",
    "models/autoports/openai_gpt_oss_20b/tt/fused_b1.py": "",
    "transformers.py": "__version__ = '5.12.1'",
    "vllm/__init__.py": "",
    "vllm/model_executor/models/registry.py": "GptOssPuzzleForCausalLM = None",
    "vllm_gaudi.py": "",
}


@pytest.fixture(scope="module")
def fake_base_image(engine, tmp_path_factory):
    name = f"base-{secrets.token_hex(5)}"
    directory = tmp_path_factory.mktemp("gpt-oss")
    files = {"/usr/local/bin/vllm": FAKE_VLLM_SCRIPT} | {f"/opt/fakes/{path}": text for path, text in MODULES.items()}
    layers = [make_standard_library_layer(directory), files]
    image = write_image(directory / "image", name, shape="classic", layers=layers, env={"PYTHONPATH": "/opt/fakes"})
    image.load(engine)
    yield image.tag
    remove_test_resources(engine, name)


@pytest.fixture
def cli(tmp_path, engine, engine_variables):
    cli = ForkingCliEnvironment(tmp_path, engine, engine_variables)
    yield cli
    cli.close()


@contextlib.contextmanager
def mock_vendor_runtimes(cli):
    """Run an engine proxy that accepts requests for Gaudi cards and GPUs, and starts containers without them."""
    with run_engine_proxy(cli, Runtimes=cli.engine.info()["Runtimes"] | {"habana": {}, "nvidia": {}}) as proxy:

        class DeviceStrippingHandler(proxy.RequestHandlerClass):
            def _forward_request(self, body):
                if self.path.partition("?")[0].endswith("/containers/create"):
                    config = json.loads(body)
                    config["HostConfig"] |= {"Runtime": "", "DeviceRequests": None}
                    body = json.dumps(config).encode()
                    self.headers.replace_header("Content-Length", str(len(body)))
                super()._forward_request(body)

        proxy.RequestHandlerClass = DeviceStrippingHandler
        cli.env["DOCKER_HOST"] = proxy.url
        yield proxy


def rewrite_recipe(cli, name, base, weights):
    """Copy the recipe into the working directory, and point it at the test environment."""
    shutil.copytree(resources.get_resource_directory("packages") / name, cli.cwd, dirs_exist_ok=True)
    recipe = yaml.safe_load((cli.cwd / "tt-model.yaml").read_text())
    recipe |= {"repo": cli.id, "name": cli.name, "source": {"base_image": base}}
    recipe["weights"]["revision"] = cli.hub.ensure_repo(recipe["weights"]["repo"]).commit(weights)
    recipe.pop("runtime", None)
    for key in ("apt", "build"):
        recipe["extensions"].pop(key, None)
    cli.hub.ensure_repo("lab/encodings").commit({"o200k_base.tiktoken": VOCABULARY})
    (vocabulary,) = recipe["extensions"]["side_files"]
    vocabulary["url"] = f"{cli.hub.url}/lab/encodings/resolve/main/o200k_base.tiktoken"
    vocabulary["sha256"] = hashlib.sha256(VOCABULARY).hexdigest()
    (cli.cwd / "tt-model.yaml").write_text(yaml.safe_dump(recipe))


def count_requested_devices(config):
    """Return the number of accelerators that the container `config` requests, for any vendor."""
    host = config["HostConfig"]
    env = dict(pair.split("=", 1) for pair in config["Env"])
    if host.get("Runtime") == "habana":
        return len(env["HABANA_VISIBLE_DEVICES"].split(","))
    return len(host["DeviceRequests"][0]["DeviceIDs"] if host.get("DeviceRequests") else host["Devices"])


@pytest.mark.parametrize(
    ("name", "host", "profile", "chip_count", "redundant_files"),
    [
        ("gpt-oss-120b-gaudi2x4", {"machine": "gaudi2", "driver_version": "1.24.1"}, "default", 4, REDUNDANT_FILES),
        ("gpt-oss-120b-p150x4", {"machine": "p150", "boards": 4}, "default", 4, REDUNDANT_FILES),
        ("gpt-oss-20b", {"machine": "p150"}, "p150", 1, REDUNDANT_FILES),
        ("gpt-oss-20b-blackhole-fast", {"machine": "quietbox2"}, "p150x4-throughput", 4, REDUNDANT_FILES),
        ("gpt-oss-puzzle-88b", {"machine": "nvidia"}, "default", 1, {}),
    ],
    ids=["gaudi", "120b", "20b", "fast", "puzzle"],
)
def test_the_recipe_is_packaged_served_qualified_and_listed(
    cli, fake_base_image, name, host, profile, chip_count, redundant_files
):
    rewrite_recipe(cli, name, fake_base_image, REQUIRED_FILES | redundant_files)
    staged = cli.run("package", "tt-model.yaml", "--json").json["folder"]

    cli.create_host(**host)
    with mock_vendor_runtimes(cli) as proxy:
        served = cli.run("serve", staged, "--json").json
        assert (served["state"], served["profile"], count_requested_devices(proxy.created[-1])) == (
            "ready",
            profile,
            chip_count,
        )
        (snapshot,) = cli.home.glob(".cache/huggingface/hub/models--*/snapshots/*")
        assert {path.name for path in snapshot.iterdir()} == set(REQUIRED_FILES)

        report = cli.run("qualify", staged, "--json").json
        outcomes = {check["name"]: check["outcome"] for check in report["checks"]}
        assert report["qualified"]
        assert report["max_tokens"] == REASONING_BUDGET
        assert (outcomes["reasoning"], outcomes["tool-batch"]) == ("passed", "passed")
        assert [server["killed"] for server in cli.run("stop", "--json").json] == [False]

    cli.env |= {"HF_TOKEN": cli.hub.create_token("acme"), "HF_HUB_DISABLE_XET": "1"}
    assert cli.run("push", staged, "--publish", "--json").json["listed"]
