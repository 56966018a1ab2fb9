import csv
import json
import signal

import pytest
from support.model_server import AS_VLLM, ModelServer
from support.processes import wait_until

from ttmodel.validation import schema

SMALL_SWEEP_OPTIONS = ("--isl", "40", "--osl", "4", "--users", "1")


@pytest.mark.smoke
def test_a_sweep_of_a_url_is_shown_and_written_in_every_format(cli):
    with ModelServer(key="open-sesame", fault=lambda number, _: "echoes" if number == 2 else None) as server:
        sweep = ("bench", "--base-url", f"{server.url}/v1", "--isl", "40,4093", "--osl", "4", "--users", "1,2")
        assert "TT_MODEL_API_KEY" in cli.run_expecting_failure(*sweep).err
        output = cli.run(*sweep, "--out", "out", env={"TT_MODEL_API_KEY": "open-sesame"}).out
    assert "Echoed" in output
    assert "p50 / p95 / p99" in output
    assert output.count("Skipped ISL 4093, OSL 4: ISL + OSL is 4097 tokens, and the context holds 4096") == 1
    output_directory = cli.cwd / "out"
    result = json.loads((output_directory / "bench.json").read_text())
    assert schema.find_problems(result, "bench") == []
    assert (result["package"], result["complete"], len(result["skipped"])) == (None, True, 2)
    rows = list(csv.DictReader((output_directory / "bench.csv").read_text().splitlines()))
    assert [(row["users"], row["requests"], row["echoed"]) for row in rows] == [("1", "4", "1"), ("2", "8", "0")]
    assert "(chart.svg)" in (output_directory / "bench.md").read_text()
    assert (output_directory / "chart.svg").exists()


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupted_sweep_keeps_its_finished_rows(cli, signal_number):
    with ModelServer(fault=lambda index, _: "hangs" if index > 5 else None) as server:
        process = cli.start("bench", "--base-url", server.url, *SMALL_SWEEP_OPTIONS, "--users", "4", "--json")
        wait_until(lambda: len(server.list_completions()) == 9)
        result = process.send_signal(signal_number)
    assert result.code == 130
    assert "Traceback" not in result.err
    assert ([row["users"] for row in result.json["rows"]], result.json["complete"]) == ([1], False)


def test_result_identifies_the_package_and_a_regression_fails_the_comparison(cli):
    package = cli.publish(top=AS_VLLM, env={"MY_TOKEN": "hush-hush"})
    baseline = cli.run("bench", cli.id, "--profile", "p150x2", *SMALL_SWEEP_OPTIONS, "--json")
    assert cli.list_containers() == []
    assert "hush-hush" not in baseline.out
    package_info = baseline.json["package"]
    host = baseline.json["host"]
    assert schema.find_problems(baseline.json, "bench") == []
    assert (package_info["image"], package_info["revision"]) == (package.image.config_digest, package.commit)
    assert package_info["weights"] == [f"{cli.weights.id}@{cli.weights.pin}"]
    assert package_info["launch"]["command"][:2] == ["vllm", "serve"]
    assert package_info["launch"]["env"]["MESH_DEVICE"] == "P150x2"
    assert (host["driver"], [device["firmware"] for device in host["devices"]]) == ("2.10.0", ["19.4.0.0"] * 2)

    baseline_path = cli.cwd / "old.json"
    baseline_path.write_text(json.dumps(baseline.json | {"rows": [baseline.json["rows"][0] | {"ttft_ms": 1}]}))
    cli.run("serve", cli.id, "--profile", "p150x2", "--env", "MODEL_TTFT=0.05")
    comparison = cli.run_expecting_failure("bench", "--compare", baseline_path, "--markdown")
    assert comparison.code == 1
    assert "ISL 40, OSL 4, users 1: TTFT (ms) 1.0 ->" in comparison.err
    assert "overridden by --env" in comparison.out
    assert "| worse |" in comparison.out
    assert cli.get_container()


def test_invalid_arguments_are_rejected(cli):
    (cli.cwd / "old.json").write_text('{"rows": [{"isl": "many"}]}')
    for arguments, expected_message in [
        (("--isl", "128,,4"), "--isl"),
        (("--users", "8", "--requests", "2"), "8 users"),
        (("--base-url", "ftp://127.0.0.1"), "not a URL"),
        (("--compare", "old.json"), "rows[0].isl"),
    ]:
        assert expected_message in cli.run_expecting_failure("bench", *arguments).err
