import pytest
from support.pulls import MB, SHARD, generate_random_bytes, pull_package

DRY_RUN = ("--with-weights", "--dry-run")


@pytest.mark.smoke
def test_a_dry_run_changes_nothing_and_matches_the_pull(cli):
    cli.publish(layers=[{"/zeros": bytes(8 * MB)}, {"/data": generate_random_bytes(MB)}])
    cli.create_host("p150", 0)
    preview = cli.run("pull", cli.id, *DRY_RUN, "--json").json
    assert list(cli.home.iterdir()) == []
    assert cli.list_images() == []
    assert cli.hub.sent_bytes.total() < 20_000
    image, weights = preview["parts"]
    assert (weights["bytes_to_fetch"], weights["files_to_fetch"]) == (sum(map(len, cli.weights.files.values())), 4)
    assert preview["hardware_warning"]
    bytes_to_fetch = image["bytes_to_fetch"] + weights["bytes_to_fetch"]
    assert sum(disk["bytes_needed"] for disk in preview["filesystems"]) > bytes_to_fetch + 10 * MB

    cli.hub.reset_log()
    assert "Pulling anyway" in pull_package(cli).err
    assert 0 <= cli.hub.sent_bytes.total() - bytes_to_fetch < 10_000

    (cli.snapshot / SHARD).resolve().unlink()
    parts = cli.run("pull", cli.id, *DRY_RUN, "--json").json["parts"]
    assert [part["bytes_to_fetch"] for part in parts] == [0, 300_000]
    assert "300 kB" in cli.run("pull", cli.id, *DRY_RUN).out


def test_gated_weights_fail_early_and_the_error_names_the_token_source(cli):
    cli.publish()
    allowed_token = cli.hub.create_token()
    denied_token = cli.hub.create_token("bob")
    cli.weights.repo.gated = True
    cli.weights.repo.allowed = {allowed_token}
    token_file = cli.home / ".cache/huggingface/token"
    token_file.parent.mkdir(parents=True)
    token_file.write_text(allowed_token)
    preview = cli.run_expecting_failure("pull", cli.id, *DRY_RUN, "--json", env={"HF_TOKEN": denied_token}).json
    assert [part["access"] for part in preview["parts"]] == ["ok", "refused"]

    stderr = cli.run_expecting_failure("pull", cli.id, "--with-weights", env={"HF_TOKEN": denied_token}).err
    assert all(text in stderr for text in ("gated", f"{cli.hub.url}/{cli.weights.id}", "from HF_TOKEN"))
    assert denied_token not in stderr
    assert cli.hub.sent_bytes.total() < 20_000

    pull_package(cli)
    assert {request.token for request in cli.hub.requests if request.is_cdn_request} == {None}


def test_an_unreadable_token_file_is_an_error(cli):
    cli.publish()
    token_file = cli.directory / "token"
    token_file.write_bytes(b"\xff\xfe")
    assert str(token_file) in cli.run_expecting_failure("pull", cli.id, env={"HF_TOKEN_PATH": token_file}).err
    assert cli.hub.requests == []
