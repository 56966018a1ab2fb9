"""Engines with non-default configurations, and an unresponsive engine."""

import contextlib
import itertools

import pytest
import yaml
from support.authors import Author
from support.engine_proxy import run_engine_proxy
from support.hub import create_certificate
from support.pulls import get_hf_cache, pull_package
from support.users import create_user

CONTAINERD_DRIVER_STATUS = [["driver-type", "io.containerd.snapshotter.v1"]]


def export_compose_service(cli, **options):
    return yaml.safe_load(cli.run("export", "compose", cli.id, **options).out)["services"]["server"]


@pytest.mark.smoke
def test_container_overrides_the_engine_stop_timeout_userns_and_log_driver(cli):
    cli.publish()
    with run_engine_proxy(cli, SecurityOptions=["name=userns"], LoggingDriver="none") as proxy:
        cli.env["DOCKER_HOST"] = proxy.url
        cli.run("serve", cli.id)
        assert "Application startup complete" in cli.run("logs").out
        command = cli.run("serve", cli.id, "--print").out
        service = export_compose_service(cli)
    attributes = cli.get_container().attrs
    assert (attributes["Config"]["StopTimeout"], attributes["HostConfig"]["UsernsMode"]) == (120, "host")
    assert all(option in command for option in ("--stop-timeout 120", "--userns host", "--log-driver local"))
    assert (service["userns_mode"], service["logging"]["driver"]) == ("host", "local")


def test_rootless_podman_keeps_supplementary_groups_through_an_annotation(cli):
    cli.create_host("p150", node_mode=0o660).set_device_group(4444)
    cli.publish()
    annotation = {"run.oci.keep_original_groups": "1"}
    with run_engine_proxy(cli, SecurityOptions=["name=rootless"], BuildahVersion="1.40") as proxy:
        cli.env["DOCKER_HOST"] = proxy.url
        cli.run("serve", cli.id, "--detach")
        assert proxy.created[0]["HostConfig"]["Annotations"] == annotation
        assert "--group-add keep-groups" in cli.run("serve", cli.id, "--print").out
        service = export_compose_service(cli)
    assert (service["annotations"], "group_add" in service) == (annotation, False)


def test_doctor_measures_the_root_directory_of_the_system_containerd(cli):
    def get_measured_directory(socket_path):
        proxy.info["Containerd"] = {"Address": socket_path}
        checks = cli.start("doctor", "--json", env={"DOCKER_HOST": proxy.url}).wait().json["checks"]
        return next(check["detail"] for check in checks if "engine's images" in check["detail"]).rpartition(" in ")[2]

    with run_engine_proxy(cli, DriverStatus=CONTAINERD_DRIVER_STATUS, DockerRootDir="/large/docker") as proxy:
        assert get_measured_directory("/var/run/docker/containerd/containerd.sock") == "/large/docker"
        cli.host.write("/etc/containerd/config.toml", '#root = "/no"\n[plugins.a]\nroot = "/no"')
        assert get_measured_directory("/run/containerd/containerd.sock") == "/var/lib/containerd"
        cli.host.write("/etc/containerd/config.toml", "version = 2\nroot = '/moved'  # A larger disk.")
        assert get_measured_directory("/run/containerd/containerd.sock") == "/moved"


def test_docker_context_certificates_apply_to_commands_and_builds(cli, base_image):
    def use_context(name, ca):
        endpoint = f"host={proxy.url},ca={ca},cert={certificate_files[0]},key={certificate_files[1]}"
        cli.run("context", "create", name, "--docker", endpoint, program="docker")
        cli.run("context", "use", name, program="docker")

    certificate_files = create_certificate(cli.directory)
    (other_ca, _) = create_certificate(cli.cwd)
    with run_engine_proxy(cli, certificate_files) as proxy:
        del cli.env["DOCKER_HOST"]
        use_context("right", certificate_files[0])
        cli.run("ps", env={"REQUESTS_CA_BUNDLE": other_ca})
        Author(cli, base_image).package()
        assert any(request.endswith("/get") for request in proxy.requests)
        use_context("wrong", other_ca)
        assert "certificates of the Docker context" in cli.run_expecting_failure("ps").err


def test_commands_report_an_engine_timeout_after_one_request(cli):
    cli.publish()
    pull_package(cli)
    commands = (["doctor"], ["ps"], ["curl"], ["stop"], ["rm"], ["serve"], ["serve", "--print"])
    with contextlib.ExitStack() as exit_stack:
        runs = []
        for path, arguments in itertools.product(("/version", "/containers/json"), commands):
            proxy = exit_stack.enter_context(run_engine_proxy(cli))
            proxy.hangs_at = path
            runs.append((proxy, cli.start(*arguments, env={"DOCKER_HOST": proxy.url})))
        for proxy, process in runs:
            result = process.wait(100)
            assert result.code == 1, str(result)
            assert "does not respond in time" in result.out + result.err, str(result)
            assert sum(proxy.hangs_at in request for request in proxy.requests) == 1, str(result)


def test_container_gets_only_the_group_that_can_read_the_weights(multi_user_cli):
    multi_user_cli.publish()
    pull_package(multi_user_cli)
    cache = get_hf_cache(multi_user_cli).rename(multi_user_cli.directory / "team-cache")
    multi_user_cli.run("-c", 'chgrp -R 4444 "$0" && chmod -R g+rwX,o= "$0"', cache, program="sh")
    multi_user_cli.env["HF_HUB_CACHE"] = str(cache)
    other_user = create_user(multi_user_cli, 123456, 4444, 5555)
    multi_user_cli.run("serve", multi_user_cli.id, **other_user)
    assert multi_user_cli.get_container().attrs["HostConfig"]["GroupAdd"] == ["4444"]
    assert multi_user_cli.inspect(
        f"/hf/hub/{multi_user_cli.snapshot.parents[1].name}/snapshots/{multi_user_cli.weights.pin}/config.json"
    )["read"]
    assert "--group-add 4444" in multi_user_cli.run("serve", multi_user_cli.id, "--print", **other_user).out
    assert export_compose_service(multi_user_cli, **other_user)["group_add"] == ["4444"]
    with run_engine_proxy(multi_user_cli, SecurityOptions=["name=rootless"]) as proxy:
        socket_path = proxy.url.removeprefix("unix://")
        multi_user_cli.run("777", socket_path, socket_path.rpartition("/")[0], program="chmod")
        other_user["env"]["DOCKER_HOST"] = proxy.url
        assert (
            "rootless Docker drops"
            in multi_user_cli.run_expecting_failure("serve", multi_user_cli.id, "--print", **other_user).err
        )
