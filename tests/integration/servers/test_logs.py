import pytest
from support.cli_environment import CLI_PATH


@pytest.mark.smoke
def test_logs_supports_full_output_tail_and_follow(cli):
    cli.publish(env={"STAND_IN_FLOOD": 300_000})
    cli.run("serve", cli.id)
    assert cli.run("logs").out.encode() == cli.get_container().logs()
    assert cli.run("logs", cli.name, "--tail", "1").out == "INFO:     Application startup complete.\n"
    truncated = cli.run("-c", '"$0" logs | head -n 1', CLI_PATH, program="sh")
    assert (truncated.out, truncated.err) == ("INFO Initializing a V1 LLM engine\n", "")

    interrupted_process = cli.start("logs", "-f")
    follow_process = cli.start("logs", "--follow")
    for process in (interrupted_process, follow_process):
        process.wait_for("startup complete")
    assert interrupted_process.interrupt().code == 130
    cli.run("stop")
    follow_result = follow_process.wait()
    assert (follow_result.code, follow_result.out.splitlines()[-1]) == (0, "Devices closed")
    assert f"no server of {cli.id} named x" in cli.run_expecting_failure("logs", cli.id, "--name", "x").err


def test_each_suggested_logs_command_selects_exactly_one_server(cli):
    cli.publish()
    for flags in ([], ["--name", "second"]):
        cli.run("serve", cli.id, "--profile", "p150", "--env", f"STAND_IN_PRINT=flags={len(flags)}", *flags)
    result = cli.run_expecting_failure("logs")
    assert result.code == 2
    suggested_commands = [line for line in result.err.splitlines() if "tt-model logs" in line]
    logs = [cli.run("-c", command, program="sh").out for command in suggested_commands]
    assert sorted(("flags=0" in log, "flags=2" in log) for log in logs) == [(False, True), (True, False)]
    assert cli.run_expecting_failure("logs", "--previous").err.count("tt-model logs --previous ") == 2
