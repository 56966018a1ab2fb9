import pytest


def get_completions(cli, line):
    """Return the bash completions for the last argument of `line`, using the generated completion script."""
    script = (
        'eval "$(_TT_MODEL_COMPLETE=source_bash tt-model)"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1));'
        ' "$(complete -p tt-model | cut -d" " -f5)" tt-model; echo "${COMPREPLY[@]}"'
    )
    return cli.run("-c", script, "bash", *line.split(" "), program="bash").out.split()


@pytest.mark.smoke
def test_bash_completes_commands_packages_and_profiles_without_a_hub_or_engine(cli):
    cli.publish()
    cli.run("pull", cli.id)
    cli.hub.stop()
    cli.env["DOCKER_HOST"] = f"unix://{cli.directory}/none"
    assert get_completions(cli, "tt-model pul") == ["pull"]
    assert get_completions(cli, "tt-model serve ") == [cli.id, "smollm2-135m-llama", "smollm2-135m-cpu"]
    assert get_completions(cli, f"tt-model serve {cli.id} --profile p150x") == ["p150x2", "p150x4"]
