"""The device data that NVML adds to sysfs and procfs. The real pynvml loads a fake driver library."""

import subprocess
from pathlib import Path

import pytest
from support.cli_environment import CliEnvironment
from support.hosts import format_gpu_uuid, make_hardware_edit

H100_BYTES = 81559 << 20
FIRST_UUID = format_gpu_uuid(0)
SECOND_UUID = format_gpu_uuid(1)


@pytest.fixture(scope="module")
def library_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("nvml")
    source = Path(__file__).parents[2] / "support/nvml.c"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", directory / "libnvidia-ml.so.1", source], check=True)
    return directory


@pytest.fixture
def gpu_cli(tmp_path, engine, engine_variables, base_image, library_directory):
    """Its commands are not forked, because the loader reads LD_LIBRARY_PATH only when a program starts."""
    cli = CliEnvironment(tmp_path, engine, engine_variables)
    cli.create_host("nvidia", 2, minors=[1, 0])
    cli.env |= {"LD_LIBRARY_PATH": str(library_directory), "NVML_GPUS": str(cli.directory / "gpus")}
    yield cli
    cli.close()


def write_gpus(cli, *lines):
    Path(cli.env["NVML_GPUS"]).write_text("\n".join(lines))


def record_process(cli, pid, name, open_path=None):
    """Without `open_path`, the descriptors of the process cannot be read, like those of another user."""
    cli.host.write(f"/proc/{pid}/comm", name)
    cli.host.write(f"/proc/{pid}/status", "Uid:\t123456")
    if open_path:
        cli.host.get_path(f"/proc/{pid}/fd").mkdir()
        cli.host.get_path(f"/proc/{pid}/fd/3").symlink_to(open_path)


def get_device_field(cli, field):
    return [device[field] for device in cli.start("doctor", "--json").wait().json["devices"]]


def test_another_users_process_blocks_its_gpu(gpu_cli):
    write_gpus(gpu_cli, f"{FIRST_UUID} 1 764", f"{SECOND_UUID} 1")
    record_process(gpu_cli, 764, "python3")
    gpu_cli.publish(kind="vllm", edit=make_hardware_edit("cuda", "gpu"))
    error = gpu_cli.run_expecting_failure("serve", gpu_cli.id, "--device-id", 0).err
    assert "device 0: held by process 764 (python3, uid 123456)" in error


def test_process_without_a_compute_context_does_not_block_the_gpu(gpu_cli):
    write_gpus(gpu_cli, f"{FIRST_UUID} 1", f"{SECOND_UUID} 1")
    record_process(gpu_cli, 820, "python3", open_path="/dev/nvidia0")
    assert get_device_field(gpu_cli, "holders") == [[], []]


def test_a_pid_of_another_namespace_is_not_attributed_to_a_local_process(gpu_cli):
    write_gpus(gpu_cli, f"{FIRST_UUID} 1 7", f"{SECOND_UUID} 1")
    record_process(gpu_cli, 7, "btop", open_path="/dev/null")
    assert get_device_field(gpu_cli, "holders") == [["a process outside this PID namespace"], []]


@pytest.mark.parametrize("second_gpu", [None, "lost 1", f"{SECOND_UUID} 1 -1"], ids=["init", "handle", "processes"])
def test_open_descriptors_are_used_if_nvml_fails(gpu_cli, second_gpu):
    if second_gpu:
        write_gpus(gpu_cli, f"{FIRST_UUID} 1", second_gpu)
    record_process(gpu_cli, 9, "python3", open_path="/dev/nvidia0")
    assert get_device_field(gpu_cli, "holders") == [[], ["process 9 (python3, uid 123456)"]]


def test_memory_comes_from_nvml_and_otherwise_from_the_name(gpu_cli):
    write_gpus(gpu_cli, f"{FIRST_UUID} {H100_BYTES}", f"{SECOND_UUID} 0")
    assert get_device_field(gpu_cli, "memory_bytes") == [H100_BYTES, 80 << 30]


def test_gpu_absent_from_nvml_and_dev_is_not_counted(gpu_cli):
    gpu_cli.host.get_path("/dev/nvidia1").unlink()
    write_gpus(gpu_cli, f"{SECOND_UUID} 1")
    assert get_device_field(gpu_cli, "id") == [0]
