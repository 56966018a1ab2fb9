"""The terminal output of `df` and `cache prune --dry-run`."""


def test_the_tables_fit_a_terminal_and_name_the_command_that_frees_the_space(cli, capture_screen):
    for version in (1, 2):
        cli.publish(version=version)
        cli.run("pull", cli.id, "--with-weights")
    output = capture_screen("df")
    assert [line.split()[1] for line in output.splitlines() if line.startswith(cli.id)] == ["current", "previous"]
    assert "tt-model rm NAME --previous" in output
    cli.run("rm", "--keep-cache")
    output = capture_screen("cache", "prune", "--dry-run", "--include-weights")
    assert all(fragment in output for fragment in (cli.id, cli.weights.id, "Would free"))
