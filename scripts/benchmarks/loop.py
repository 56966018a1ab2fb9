"""The overhead of tt-model between an edit of the model code and a server that runs it."""

import secrets
import subprocess
import time
from contextlib import suppress
from http.client import HTTPException

from support.authors import ServerAuthor, write_files
from support.images import write_image

from benchmarks.measure import (
    MB,
    PROGRAM,
    ResultRow,
    compute_median_difference,
    create_cli,
    format_medians,
    measure_command,
    run_interleaved,
)

VERIFY_SCRIPT = "import model.word"
PADDING_COMMAND = f"python3 -c \"import os; open('/padding', 'wb').write(os.urandom({300 * MB}))\""
READY_TIMEOUT_SECONDS = 60


def measure_edit_loop(rounds):
    for source_field in ("base_image", "dockerfile"):
        with create_cli() as cli:
            yield _measure_source(cli, source_field, 3 * rounds)


def _measure_source(cli, source_field, rounds):
    base_image = write_image(cli.directory / "base", cli.name, shape="classic")
    base_image.load(cli.engine)
    author = ServerAuthor(cli, base_image.tag)
    author.recipe["verify"] = [VERIFY_SCRIPT]
    if source_field == "dockerfile":
        write_files(author.directory, {"Dockerfile": f"FROM {base_image.tag}\nRUN {PADDING_COMMAND}\n"})
        author.recipe["source"] = {"dockerfile": "Dockerfile", "code": ["model"]}
    else:
        author.recipe["extensions"] = {"build": [PADDING_COMMAND]}
    author.package()
    cli.run("serve", author.file)
    pairs = run_interleaved(rounds, lambda: _measure_restart(author), lambda: _measure_baseline(author))
    case = f"An edit is served, later than its check, a stop and a start (`{source_field}`)"
    return ResultRow(case, format_medians(pairs, "{:.2f} s"), compute_median_difference(pairs), 3, " s")


def _measure_restart(author):
    message = secrets.token_hex(4)
    author.set_message(message)
    seconds = measure_command(author.cli, PROGRAM, "restart", author.file).seconds
    assert author.fetch_response()["word"] == message
    return seconds


def _measure_baseline(author):
    """Return the seconds that the engine needs to run `VERIFY_SCRIPT`, and to stop and start the server."""
    container = author.cli.get_container()
    command = ["docker", "run", "--rm", "--network=none", container.attrs["Image"], "python3", "-c", VERIFY_SCRIPT]
    start_time = time.monotonic()
    subprocess.run(command, env=author.cli.env, check=True)
    container.stop()
    container.start()
    while time.monotonic() - start_time < READY_TIMEOUT_SECONDS:
        with suppress(OSError, HTTPException):
            author.fetch_response()
            return time.monotonic() - start_time
        time.sleep(0.01)
    raise TimeoutError(f"the restarted container did not respond within {READY_TIMEOUT_SECONDS} s")
