import pytest


@pytest.mark.smoke
def test_stored_token_grants_access_and_an_invalid_token_does_not_replace_it(cli):
    token = cli.hub.create_token("alice")
    token_file = cli.home / ".cache/huggingface/token"
    repo = cli.publish().repo
    repo.private = True
    repo.allowed = {token}
    assert "tt-model login" in cli.run_expecting_failure("info", cli.id).err
    assert cli.run_expecting_failure("-c", "tt-model login <&-", program="sh").code == 2

    result = cli.run("login", stdin=f"{token}\n", env={"HF_TOKEN": cli.hub.create_token("bob")})
    assert result.out == "Logged in as alice\n"
    assert "HF_TOKEN is set" in result.err
    assert token not in result.err
    assert token_file.stat().st_mode & 0o077 == 0

    assert "does not accept" in cli.run_expecting_failure("login", "--token", "hf_wrong").err
    assert token_file.read_text() == token
    assert cli.run("info", cli.id, "--json").json["id"] == cli.id
