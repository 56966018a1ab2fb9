import pytest
from support.users import create_user


def get_failed_checks(result):
    """Return the state of each failed check by name, except `disk`, which measures the real filesystem."""
    assert result.out, str(result)
    checks = [check for check in result.json["checks"] if check["state"] != "ok" and check["name"] != "disk"]
    assert all(check["fix"] for check in checks)
    return {check["name"]: check["state"] for check in checks}


@pytest.mark.smoke
def test_a_healthy_host_passes_lists_device_users_and_is_not_modified(cli):
    cli.create_host("quietbox2").record_device_user(2, pid=71)
    report = cli.run("doctor", "--json")
    assert get_failed_checks(report) == {}
    names = {"engine", "devices", "driver", "firmware", "hugepages", "permissions", "disk", "caches", "hub", "token"}
    assert {check["name"] for check in report.json["checks"]} == {*names, "records"}
    assert [len(device["holders"]) for device in report.json["devices"]] == [0, 0, 1, 0]
    assert "process 71" in cli.run("doctor").out
    assert list(cli.home.iterdir()) == []


@pytest.mark.parametrize(
    ("machine", "options", "expected"),
    [
        ("cpu", {}, {}),
        ("t3k", {"iommu": True, "hugepages": False, "selinux": True}, {}),
        ("p150", {"hugepages": False}, {"hugepages": "problem"}),
        ("n300", {"driver": False}, {"driver": "problem"}),
    ],
)
def test_each_host_fault_is_reported_once_and_sets_the_exit_code(cli, machine, options, expected):
    cli.create_host(machine, **options)
    assert get_failed_checks((cli.run_expecting_failure if expected else cli.run)("doctor", "--json")) == expected


def test_without_an_engine_other_checks_run_and_no_token_is_printed(cli):
    cli.host.write("/sys/class/tenstorrent/tenstorrent!1/tt_fw_bundle_ver", "18.0.0.0")
    report = cli.run_expecting_failure(
        "doctor", "--json", env={"DOCKER_HOST": f"unix://{cli.cwd}/absent", "HF_TOKEN": "hf_hush"}
    )
    assert get_failed_checks(report) == {"engine": "problem", "firmware": "warning", "token": "warning"}
    assert ("HF_TOKEN" in report.out, "hf_hush" in str(report)) == (True, False)


def test_a_hub_that_is_down_is_only_a_warning(cli):
    cli.hub.stop()
    assert get_failed_checks(cli.run("doctor", "--json")) == {"hub": "warning"}


def test_inaccessible_devices_and_directories_are_reported(multi_user_cli):
    multi_user_cli.create_host("p150", node_mode=0o660).set_device_group(4444)
    user_options = create_user(multi_user_cli, 123456)
    (user_options["env"]["HOME"] / ".cache/tt-model").mkdir(mode=0o700, parents=True)
    failed_checks = get_failed_checks(multi_user_cli.run_expecting_failure("doctor", "--json", **user_options))
    assert (failed_checks["permissions"], "caches" in failed_checks) == ("problem", True)


def test_a_corrupt_or_unreadable_trust_policy_is_a_problem(cli):
    policy_path = cli.home / ".config/tt-model/trust.json"
    policy_path.parent.mkdir(parents=True)
    policy_path.write_text('{"format": 1, "patterns": {"acme/*": []}}')
    assert get_failed_checks(cli.run("doctor", "--json")) == {}

    policy_path.write_text("{}")
    corrupt_result = cli.run_expecting_failure("doctor", "--json")
    assert get_failed_checks(corrupt_result) == {"trust": "problem"}
    assert f"{policy_path} is corrupt" in corrupt_result.out

    policy_path.unlink()
    cli.host.write("/etc/tt-model/trust.json/a directory", "")
    unreadable_result = cli.run_expecting_failure("doctor", "--json")
    assert get_failed_checks(unreadable_result) == {"trust": "problem"}
    assert "/etc/tt-model/trust.json cannot be read" in unreadable_result.out
