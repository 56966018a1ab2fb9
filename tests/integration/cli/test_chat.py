import contextlib
import os
import pty
import readline
import select
import signal
import subprocess

import pytest
from support.cli_environment import CLI_PATH
from support.fake_server import RESPONSE_TEXT
from support.model_server import HttpError
from support.processes import wait_until
from support.scripted_server import DISCONNECT, ENDLESS_STREAM, ScriptedServer

from ttmodel.inference.client import InferenceClient
from ttmodel.inference.conversation import Conversation
from ttmodel.settings import Settings
from ttmodel.transfer.network import Network


class ChatTerminal:
    """`tt-model chat` on a dedicated pseudo-terminal."""

    def __init__(self, cli, server):
        self.fd, child_fd = pty.openpty()
        argv = ["setsid", "--ctty", CLI_PATH, "chat", "--base-url", server.url]
        env = cli.env | {"TERM": "xterm", "NO_COLOR": "1"}
        self.process = subprocess.Popen(argv, env=env, stdin=child_fd, stdout=child_fd, stderr=child_fd)
        os.close(child_fd)
        self.buffer = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.fd)

    def send_keys(self, keys, until=">>> "):
        """Send `keys`, and return the output that precedes `until`."""
        os.write(self.fd, keys.encode())

        def has_marker():
            with contextlib.suppress(OSError):
                if select.select([self.fd], [], [], 0)[0]:
                    self.buffer += os.read(self.fd, 4096)
            return until.encode() in self.buffer

        wait_until(has_marker)
        output, _, self.buffer = self.buffer.partition(until.encode())
        select.select([], [], [], 0.1)  # Python handles a signal at the prompt only once it waits for a key.
        return output.decode()


def run_piped_chat(cli, server, text="Hi", *args, **options):
    return cli.start("chat", "--base-url", server.url, *args, stdin=text, **options).wait()


@pytest.mark.smoke
def test_piped_input_sends_one_unlimited_message_and_prints_only_the_response(cli):
    with ScriptedServer([{"reasoning": "Hmm."}, "Grü\u2028ße\x1b", "[2J", "!"], key="sesame") as server:
        result = run_piped_chat(
            cli, server, "One\n\n  two\n", "--system", "Be brief.", env={"TT_MODEL_API_KEY": "sesame"}
        )
    assert (result.code, result.out, result.err) == (0, "Grü\u2028ße!\n", "")
    (body,) = server.list_chats()
    assert body["messages"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "One\n\n  two"},
    ]
    assert set(body) == {"model", "messages", "stream", "stream_options"}


@pytest.mark.parametrize(
    ("text", "content"),
    [
        ("\n<think>\nIs 1 < 2? </t Yes.\n</think>\n\nYes, <think> too.", "Yes, <think> too."),
        ("<think></think>Yes.", "Yes."),
        ("<thin> is no tag.", "<thin> is no tag."),
        ("<th", "<th"),
    ],
)
def test_tagged_reasoning_is_separated_from_the_content_at_any_chunk_boundary(text, content):
    with ScriptedServer(list(text), [text]) as server:
        conversation = Conversation(InferenceClient.from_url(Network(Settings({})), server.url, None, 10), "model")
        for _ in range(2):
            chunks = list(conversation.send_message("Hi"))
            assert "".join(chunk.text for chunk in chunks if not chunk.is_reasoning) == content
            reasoning = "".join(chunk.text for chunk in chunks if chunk.is_reasoning)
            assert reasoning == ("Is 1 < 2? </t Yes." if "1 < 2" in text else "")
            assert conversation.history[-1]["content"] == content


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (["Half", DISCONNECT], "ended before the answer did"),
        (HttpError(500, "out of memory"), "out of memory"),
        (HttpError(404, "Not Found"), "cannot chat"),
        (HttpError(404, "The model `rules` does not exist."), "does not know the model"),
        ({"object": "error", "message": "The model does not support Chat Completions API"}, "cannot chat"),
    ],
)
def test_failed_response_fails_a_piped_chat(cli, reply, cause):
    with ScriptedServer(reply) as server:
        result = run_piped_chat(cli, server)
    assert result.code == 1
    assert cause in result.err
    assert "hint: " in result.err


def test_non_streamed_and_truncated_responses_succeed(cli):
    with ScriptedServer({"choices": [{"message": {"content": "Whole"}}]}, ["Cut"], finish="length") as server:
        complete_result = run_piped_chat(cli, server)
        truncated_result = run_piped_chat(cli, server)
    assert complete_result.code == 0
    assert complete_result.out == "Whole\n"
    assert truncated_result.code == 0
    assert truncated_result.out == "Cut\n"
    assert "cut off" in truncated_result.err


def test_invalid_usage_is_rejected_before_any_request(cli):
    assert cli.run_expecting_failure("chat", cli.id, stdin=" \n").code == 2
    assert cli.run_expecting_failure("chat", cli.id, "--base-url", cli.hub.url, stdin="Hi").code == 2
    assert not cli.hub.requests


def test_conversation_keeps_its_history_after_errors_and_interrupts(cli):
    replies = (
        [{"reasoning_content": "Hmm."}, "Paris\x1b]0;", "title\x07."],
        HttpError(400, "the request exceeds the available context size"),
        ["Half", DISCONNECT],
        [ENDLESS_STREAM],
        ["Both."],
        ["Fresh."],
    )
    with ScriptedServer(*replies) as server, ChatTerminal(cli, server) as terminal:
        terminal.send_keys("")
        output = terminal.send_keys("Frane\x1b[Dc\r")
        assert "[reasoning]\r\nHmm.\r\n[end of reasoning]\r\nParis.\r\n" in output
        assert "tokens/s" in output
        assert "/clear" in terminal.send_keys("Too long\r")
        assert "error:" in terminal.send_keys("Broken\r")
        terminal.send_keys("Go on\r", until="more")
        assert "interrupted" in terminal.send_keys("\x03")
        wait_until(lambda: server.disconnect_count)
        terminal.send_keys("Never sent", until="sent")
        terminal.send_keys("\x03")
        has_bracketed_paste = readline.backend == "readline"  # Some builds of Python use libedit, which lacks it.
        terminal.send_keys("\x1b[200~One\rTwo\x1b[201~\r" if has_bracketed_paste else "One\r", until="tokens/s")
        first, content, second, partial, pasted = server.get_last_history()
        assert (first, content, second) == ("France", "Paris\x1b]0;title\x07.", "Go on")
        assert pasted == ("One\nTwo" if has_bracketed_paste else "One")
        assert set(partial.split()) == {"more"}
        terminal.send_keys("")
        terminal.send_keys("/clear\r")
        terminal.send_keys("Again\r")
        assert server.get_last_history() == ["Again"]
        os.write(terminal.fd, b"\x04")
        assert terminal.process.wait(30) == 0


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("is_streaming", [False, True])
def test_other_signals_end_the_conversation(cli, signal_number, is_streaming):
    with ScriptedServer([ENDLESS_STREAM]) as server, ChatTerminal(cli, server) as terminal:
        terminal.send_keys("")
        if is_streaming:
            terminal.send_keys("Go on\r", until="more")
        terminal.process.send_signal(signal_number)
        assert terminal.process.wait(30) == 130


def test_target_is_served_once_and_then_reused(cli):
    cli.publish()
    first = cli.run("chat", cli.id, "--profile", "p150", stdin="Hi")
    assert first.out == f"{RESPONSE_TEXT}\n"
    assert f"tt-model stop {cli.id} --profile p150" in first.err
    cli.run("stop")
    assert cli.run("chat", stdin="Hi").out == f"{RESPONSE_TEXT}\n"
    cli.run("stop")

    cli.run("serve", cli.id, "--name", "a", "--detach", env={"TT_MODEL_API_KEY": "sesame"})
    cli.publish(version=2)
    cli.run("pull", cli.id)
    for target in ([], [cli.id], [cli.name, "--name", "a"]):
        assert cli.run("chat", *target, stdin="Hi", env={"TT_MODEL_API_KEY": "another"}).out == f"{RESPONSE_TEXT}\n"
    assert len(cli.list_containers()) == 1


def test_chat_waits_for_a_starting_server(cli):
    cli.publish(env={"STAND_IN_DELAY": "3"})
    cli.run("serve", cli.id, "--detach")
    assert cli.run("chat", stdin="Hi").out == f"{RESPONSE_TEXT}\n"


def test_an_installed_package_that_is_named_as_the_model_is_served(cli):
    cli.publish()
    second = cli.publish(id=f"{cli.id}-2")
    cli.run("serve", cli.id, "--profile", "p150")
    cli.run("pull", second.id)
    result = cli.run("chat", "--model", second.id, "--profile", "p150", stdin="Hi")
    assert result.out == f"{RESPONSE_TEXT}\n"
    assert f"tt-model stop {second.id} " in result.err


def test_a_server_of_another_revision_is_rejected_before_any_download(cli):
    running = cli.publish()
    cli.run("serve", cli.id, "--profile", "p150")
    requested = cli.publish(version=2)
    for target in (f"{cli.id}@{requested.commit}", requested.directory):
        result = cli.run_expecting_failure("chat", target, stdin="Hi")
        assert f"runs the revision {running.commit[:12]}" in result.err
    assert cli.run("list", "--json").json[0]["revision"] == running.commit


def test_a_revision_selects_among_the_running_servers_without_the_hub(cli):
    first = cli.publish()
    cli.run("serve", cli.id, "--profile", "p150", "--name", "first")
    cli.publish(version=2)
    cli.run("serve", cli.id, "--profile", "p150", "--refresh")
    cli.hub.requests.clear()
    result = cli.run("--verbose", "chat", f"{cli.id}@{first.commit[:8]}", stdin="Hi")
    assert f"{cli.get_endpoint(cli.list_containers()[0])}/v1/chat/completions" in result.err
    assert cli.hub.requests == []
