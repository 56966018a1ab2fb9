import shlex
import shutil

import pytest
from support.hosts import make_hardware_edit
from support.pulls import get_store_directory
from support.users import create_user

BLACKHOLE_EDIT = make_hardware_edit("blackhole", "p150x4", "p150x2", "p150")
WORMHOLE_EDIT = make_hardware_edit("wormhole_b0", "n150x32", "n300x4", "n300", "n150")


def get_printed_command(cli, *args):
    return " ".join(shlex.split(cli.run("serve", cli.id, "--print", *args).out.replace("\\\n", "")))


def has_no_large_downloads(cli):
    return not cli.list_images() and not cli.snapshot.exists() and not list(get_store_directory(cli).glob("_blobs/*"))


@pytest.mark.parametrize(
    ("edit", "machines"),
    [
        (BLACKHOLE_EDIT, {"p100": ("p150", 1), "p150": ("p150", 1), "p300": ("p150x2", 2), "quietbox2": ("p150x4", 4)}),
        (WORMHOLE_EDIT, {"n150": ("n150", 1), "n300": ("n300", 1), "t3k": ("n300x4", 4), "galaxy": ("n150x32", 32)}),
    ],
    ids=["blackhole", "wormhole"],
)
def test_tenstorrent_hosts_serve_the_largest_profile_that_fits(cli, edit, machines):
    default_profile = cli.publish(edit=edit).manifest["container"]["default_profile"]
    for machine, (profile, node_count) in machines.items():
        cli.create_host(machine)
        result = cli.run("serve", cli.id, "--json")
        assert (result.json["profile"], result.json["state"]) == (profile, "ready")
        assert ("the largest profile that fits" in result.err) == (profile != default_profile)
        assert cli.inspect()["nodes"] == result.json["devices"] == list(range(node_count))
        assert cli.inspect("/dev/hugepages-1G")["write"]
        assert cli.get_container().attrs["HostConfig"]["IpcMode"] == "host"
        cli.get_container().remove(force=True)


@pytest.mark.smoke
def test_cpu_package_gets_no_device_and_private_shared_memory(cli):
    cli.create_host("cpu")
    cli.publish(kind="vllm", edit=lambda manifest: manifest.update(extensions={"version": 1, "shm_size": "512m"}))
    cli.run("serve", cli.id)
    config = cli.get_container().attrs["HostConfig"]
    assert (config["Devices"] or [], config["ShmSize"], config["IpcMode"] == "host") == ([], 512 << 20, False)


def test_gaudi_requires_the_habana_runtime_before_any_download(cli):
    cli.create_host("gaudi2")
    cli.publish(kind="vllm", edit=make_hardware_edit("gaudi2", "gaudi2x2"))
    command = get_printed_command(cli, "--device-id", "4,5")
    assert "--runtime habana" in command
    assert "--env HABANA_VISIBLE_DEVICES=4,5 " in command
    if "habana" not in cli.engine.info()["Runtimes"]:
        assert "no `habana` runtime" in cli.run_expecting_failure("serve", cli.id).err
        assert has_no_large_downloads(cli)


def test_gpu_is_requested_by_uuid_and_failure_leaves_no_reservation(cli):
    cli.create_host("nvidia", 2)
    cli.publish(kind="vllm", edit=make_hardware_edit("cuda", "gpu"))
    assert "--gpus device=GPU-00000000-0000-0000-0000-000000000001 " in get_printed_command(cli, "--device-id", "1")
    if not shutil.which("nvidia-container-runtime-hook"):
        assert "nvidia-container-toolkit" in cli.run_expecting_failure("serve", cli.id).err
        assert cli.list_containers() == []


def test_incompatible_host_is_rejected_before_any_download(cli):
    cli.publish()
    for machine, options, expected_message in [
        ("t3k", {}, "built for blackhole, but this host has 8 wormhole_b0 chips"),
        ("cpu", {}, "this host has no accelerator"),
        ("p150", {"driver": False}, "kernel driver"),
        ("p150", {"hugepages": False}, "hugepages-setup.sh"),
    ]:
        cli.create_host(machine, **options)
        assert expected_message in cli.run_expecting_failure("serve", cli.id).err
    assert has_no_large_downloads(cli)


def test_selinux_host_with_an_iommu_serves_without_relabeling_the_weights(cli):
    cli.create_host("p150", selinux=True, iommu=True, hugepages=False)
    cli.publish()
    cli.run("serve", cli.id)
    mounts = {mount["Source"]: mount["Mode"] for mount in cli.get_container().attrs["Mounts"]}
    assert {mode for source, mode in mounts.items() if source.startswith(str(get_store_directory(cli)))} == {"z"}
    assert {mode for source, mode in mounts.items() if "huggingface" in source} == {""}
    assert not cli.inspect("/dev/hugepages-1G")["exists"]


def test_current_docker_context_selects_the_engine(cli):
    address = cli.env.pop("DOCKER_HOST")
    link = cli.cwd / "engine.sock"
    link.symlink_to(address.removeprefix("unix://"))
    cli.run("context", "create", "lab", "--docker", f"host=unix://{link}", program="docker")
    cli.run("context", "use", "lab", program="docker")
    assert str(link) in cli.run("doctor", "--json").json["checks"][0]["detail"]
    link.unlink()
    assert f"{link}" in cli.run_expecting_failure("ps").err


def test_unnamed_uid_gets_a_home_the_device_group_and_private_caches(multi_user_cli):
    multi_user_cli.create_host("p150", node_mode=0o660)
    multi_user_cli.host.set_device_group(4444)
    multi_user_cli.publish()
    assert (
        "Only the group 4444 may open"
        in multi_user_cli.run_expecting_failure("serve", multi_user_cli.id, **create_user(multi_user_cli, 123456)).err
    )

    group_member = create_user(multi_user_cli, 123456, 4444)
    multi_user_cli.run("serve", multi_user_cli.id, **group_member)
    inspection = multi_user_cli.inspect()
    assert (inspection["uid"], 4444 in inspection["groups"], bool(inspection["env"]["USER"])) == (123456, True, True)
    assert all(
        multi_user_cli.inspect(path)["write"]
        for path in (inspection["env"]["HOME"], "/cache", "/hf", "/dev/tenstorrent/0")
    )

    (cache_directory,) = (
        path.parent for path in group_member["env"]["HOME"].glob(".cache/tt-model/_caches/*/cache/boots")
    )
    multi_user_cli.run("stop", **group_member)
    (cache_directory / "by-root").mkdir()
    for command in ("serve", "doctor"):
        assert (
            f"sudo chown -R 123456:123456 {cache_directory}"
            in multi_user_cli.run_expecting_failure(command, **group_member).err
        )
    assert multi_user_cli.list_containers() == []
