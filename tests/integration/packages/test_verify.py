import pytest
from support.pulls import (
    SHARD,
    assert_only_verified_blobs,
    compute_sha256,
    flip_byte,
    get_blob_path,
    pull_package,
    read_files,
)


@pytest.mark.smoke
def test_verify_reports_each_problem_offline_and_repair_fetches_only_those_files(cli):
    image = cli.publish().image
    pull_package(cli)
    flip_byte(cli.snapshot / SHARD)
    flip_byte(cli.snapshot / "config.json")
    flip_byte(get_blob_path(cli, image.layers[-1]))
    (cli.snapshot / "model-00002-of-00002.safetensors").unlink()
    cli.engine.api.remove_image(image.tag)
    cli.hub.reset_log()

    problems = cli.run_expecting_failure("verify", cli.id, "--json").json["problems"]
    assert len(problems) == 5
    assert f"{cli.weights.id}/{SHARD} is corrupt" in problems
    assert cli.hub.requests == []

    cli.run("verify", cli.id, "--repair")
    assert cli.hub.sent_bytes[compute_sha256(cli.weights.files[SHARD])] == 300_000
    assert cli.hub.sent_bytes.total() < 310_000
    assert read_files(cli.snapshot) == cli.weights.files
    assert_only_verified_blobs(cli)
    assert cli.run("verify", cli.id, "--json").json["problems"] == []


def test_weights_that_were_never_pulled_are_not_an_error(cli):
    cli.publish()
    cli.run("pull", cli.id)
    assert "have not been pulled" in cli.run("verify", cli.id, "--repair").err
    assert not cli.snapshot.exists()


def test_a_repair_that_fails_offline_succeeds_online(cli):
    cli.publish()
    pull_package(cli)
    flip_byte(cli.snapshot / SHARD)
    assert "HF_HUB_OFFLINE" in cli.run_expecting_failure("verify", cli.id, "--repair", env={"HF_HUB_OFFLINE": 1}).err
    cli.run("verify", cli.id, "--repair")
    assert read_files(cli.snapshot) == cli.weights.files


def test_the_blobs_of_a_staged_directory_are_verified(cli):
    staged = cli.stage()
    cli.run("verify", staged.directory)
    flip_byte(staged.image.get_blob_path(staged.image.layers[-1]))
    assert f"{staged.image.layers[-1][7:]} is corrupt" in cli.run_expecting_failure("verify", staged.directory).err
