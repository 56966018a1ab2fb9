"""NVIDIA hosts: displayed device indices, an engine that cannot assign GPUs, and GPUs without a device node."""

import json
import shutil

import pytest
from support.engine_proxy import run_engine_proxy
from support.hosts import format_gpu_uuid, make_hardware_edit
from support.images import write_image
from support.manifests import LABEL
from support.registry import Registry
from support.stacks import Stack

needs_engine_without_toolkit = pytest.mark.skipif(
    bool(shutil.which("nvidia-container-runtime-hook")), reason="the engine has NVIDIA's container toolkit"
)


@pytest.fixture
def gpu_engine(cli):
    """An engine that has the toolkit's hook, and no `nvidia` runtime."""
    with run_engine_proxy(cli) as proxy:
        proxy.has_gpu_hook = True
        cli.env["DOCKER_HOST"] = proxy.url
        yield proxy


@pytest.fixture
def gpu_package(cli):
    cli.create_host("nvidia", 2, minors=[1, 0])
    cli.publish(kind="vllm", edit=make_hardware_edit("cuda", "gpu"))


@pytest.fixture
def stock_images(cli, tmp_path):
    """Publish a plain model, and return the references of its stock images, which are in a loopback registry."""
    cli.env |= {"HTTPS_PROXY": cli.hub.url, "NO_PROXY": "127.0.0.1"}
    cli.create_host("cpu")
    config = json.dumps({"architectures": ["LlamaForCausalLM"], "model_type": "llama"})
    cli.hub.ensure_repo(cli.id).commit(
        {"config.json": config, "model.safetensors": b"tensors", "q-Q4_K_M.gguf": b"GGUF"}
    )
    references = {}
    with Registry(tmp_path / "registry") as registry:
        for name in ("vllm-cpu", "vllm-cuda", "llama-cpp", "llama-cpp-cuda"):
            image = write_image(cli.directory / f"staged-{name}", cli.name, env={"MARK": name}, identity=cli.name)
            registry.push(image, f"vendor/{cli.name}", name)
            references[name] = f"{registry.host}/vendor/{cli.name}:{name}"
        config_file = cli.home / ".config/tt-model/config.yaml"
        config_file.parent.mkdir(parents=True)
        config_file.write_text(json.dumps({"images": references}))
        yield references


def get_requested_gpus(engine):
    return engine.created[-1]["HostConfig"]["DeviceRequests"][0]["DeviceIDs"]


def get_installed_arch(cli):
    return cli.run("info", cli.id, "--json").json["manifest"]["arch"]


def get_permission_states(result):
    return [check["state"] for check in result.json["checks"] if check["name"] == "permissions"]


def remove_gpu_node(cli):
    cli.create_host("nvidia").get_path("/dev/nvidia0").unlink()


@pytest.mark.smoke
def test_output_shows_the_device_index_and_labels_keep_the_minor_number(cli, gpu_package, gpu_engine):
    assert "devices 0" in cli.run("serve", cli.id, "--device-id", 0).err
    assert get_requested_gpus(gpu_engine) == [format_gpu_uuid(0)]
    labels = cli.get_container().labels
    assert labels[f"{LABEL}.nvidia-devices"] == "1"
    assert json.loads(labels[f"{LABEL}.request"])["device_ids"] == [1]
    assert cli.get_server_row()["devices"] == [0]
    assert "device 0: held by" in cli.run_expecting_failure("serve", cli.id, "--name", "second", "--device-id", 0).err


@pytest.mark.parametrize("options", [(), ("--device-id", 0)])
def test_restart_keeps_the_gpu(cli, gpu_package, gpu_engine, options):
    cli.run("serve", cli.id, *options)
    cli.run("restart", cli.id)
    assert get_requested_gpus(gpu_engine) == [format_gpu_uuid(0)]


def test_doctor_identifies_each_gpu(cli, gpu_package, gpu_engine):
    assert ["81920", "MiB", "0000:02:00.0", format_gpu_uuid(1), "free"] == cli.run("doctor").out.split()[-5:]
    device = cli.run("doctor", "--json").json["devices"][1]
    assert (device["pci_address"], device["uuid"]) == ("0000:02:00.0", format_gpu_uuid(1))


@needs_engine_without_toolkit
def test_doctor_fails_if_the_engine_cannot_assign_gpus(cli, gpu_package):
    result = cli.run_expecting_failure("doctor", "--json")
    assert get_permission_states(result) == ["problem"]
    assert "nvidia-container-toolkit" in result.err
    assert not cli.engine.api.containers(all=True, filters={"label": f"{LABEL}.host-root={cli.host.root}"})


@pytest.mark.parametrize("machine", ["nvidia", "gaudi2"])
def test_doctor_omits_the_permissions_check_without_an_engine(cli, machine):
    cli.create_host(machine)
    result = cli.run_expecting_failure("doctor", "--json", env={"DOCKER_HOST": f"unix://{cli.cwd}/absent"})
    assert get_permission_states(result) == []


@needs_engine_without_toolkit
def test_nothing_is_downloaded_if_the_engine_cannot_assign_gpus(cli, gpu_package):
    stack = Stack(cli).write(chat={"profile": "gpu"})
    for command in (("serve", cli.id), ("chat", cli.id), ("bench", cli.id), ("up", "-f", stack.file)):
        assert "nvidia-container-toolkit" in cli.run_expecting_failure(*command, stdin="Hello").err
    assert not cli.list_images()
    assert not cli.snapshot.exists()
    cli.run("pull", cli.id)


@needs_engine_without_toolkit
def test_error_names_a_gpu_that_is_missing_from_the_cdi_spec(cli, gpu_package):
    cli.host.write("/etc/cdi/nvidia.yaml", json.dumps({"kind": "nvidia.com/gpu", "devices": [{"name": "0"}]}))
    with run_engine_proxy(cli, CDISpecDirs=["/etc/cdi"]) as proxy:
        result = cli.run_expecting_failure("serve", cli.id, "--device-id", 1, env={"DOCKER_HOST": proxy.url})
    assert "has no device for GPU 1 (/dev/nvidia0)" in result.err


@pytest.mark.parametrize(
    ("machine", "suffix"), [("nvidia", ""), ("nvidia", ":Q4_K_M"), ("p150", ""), ("gaudi2", ""), ("wsl", "")]
)
def test_serve_fails_if_the_accelerator_has_no_device_node(cli, stock_images, machine, suffix):
    if machine == "wsl":
        cli.host.write("/dev/dxg", "")
    else:
        cli.create_host(machine, driver=False)
    error = cli.run_expecting_failure("serve", cli.id + suffix).err
    assert "device node" in error
    assert "--profile cpu" in error
    assert not cli.list_images()


def test_gguf_needs_no_tenstorrent_node(cli, stock_images):
    cli.create_host("p150", driver=False)
    assert "device node" not in cli.run("pull", f"{cli.id}:Q4_K_M").err


def test_cpu_profile_serves_a_gpu_installation_after_the_device_node_disappears(cli, stock_images):
    cli.create_host("nvidia")
    cli.run("pull", cli.id)
    remove_gpu_node(cli)
    assert "--profile cpu" in cli.run_expecting_failure("serve", cli.id).err
    cli.run("serve", cli.id, "--profile", "cpu")
    assert cli.inspect()["env"]["MARK"] == "vllm-cpu"


@pytest.mark.parametrize("suffix", ["", ":Q4_K_M"])
def test_pull_reselects_the_image_when_a_device_appears(cli, stock_images, suffix):
    remove_gpu_node(cli)
    assert "this is the image for the CPU" in cli.run("pull", cli.id + suffix).err
    cli.create_host("nvidia")
    cli.run("pull", cli.id)
    assert get_installed_arch(cli) == "cuda"


def test_outdated_and_pull_all_detect_a_new_device(cli, stock_images):
    cli.run("pull", cli.id)
    cli.create_host("nvidia")
    assert cli.id in cli.run("outdated").out
    cli.run("pull", "--all")
    assert get_installed_arch(cli) == "cuda"


def test_pull_keeps_an_explicitly_selected_cpu_image(cli, stock_images):
    remove_gpu_node(cli)
    assert "device node" not in cli.run("pull", cli.id, "--image", stock_images["vllm-cpu"]).err
    cli.create_host("nvidia")
    cli.run("pull", cli.id)
    assert get_installed_arch(cli) == "cpu"


def test_pull_keeps_the_cpu_image_if_the_accelerator_has_no_image(cli, stock_images):
    cli.run("pull", cli.id)
    cli.create_host("gaudi2")
    assert "keeps the image for the CPU" in cli.run("pull", cli.id).err


def test_serve_warns_of_an_unused_gpu_and_restart_moves_to_it(cli, stock_images, gpu_engine):
    cli.run("pull", cli.id)
    cli.create_host("nvidia")
    assert "is installed for the CPU" in cli.run("serve", cli.id).err
    cli.run("restart", cli.id, "--refresh")
    assert cli.inspect()["env"]["MARK"] == "vllm-cuda"


def test_stack_image_depends_on_the_device_and_the_cpu_profile(cli, stock_images, gpu_engine):
    remove_gpu_node(cli)
    stack = Stack(cli)
    stack.write(chat={"profile": None})
    assert "profile: cpu" in stack.run_up_expecting_failure().err
    stack.write(chat={"profile": "cpu"}).run_up()
    cli.create_host("nvidia")
    stack.write(chat={"profile": None}).run_up("--update")
    assert cli.inspect()["env"]["MARK"] == "vllm-cuda"
    stack.write(chat={"profile": "cpu"}).run_up()
    assert cli.inspect()["env"]["MARK"] == "vllm-cpu"
    cli.run("down", stack.name)
