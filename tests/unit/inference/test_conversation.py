import json
import time

import pytest

from ttmodel.inference.conversation import Conversation


class InMemoryClient:
    """Streams each of `deltas` in a separate update, as a slow network does."""

    def __init__(self, deltas):
        self._deltas = deltas

    def stream_reply(self, call, reply):
        reply.start(200, "text/event-stream", True)
        for delta in self._deltas:
            reply.receive(f"data: {json.dumps({'choices': [{'delta': delta}]})}\n\n".encode(), 1)
            yield


def measure_cpu_seconds(deltas):
    start_time = time.process_time()
    delta_count = sum(1 for _ in Conversation(InMemoryClient(deltas), "model").send_message("Hi"))
    assert delta_count == len(deltas) - 1
    return time.process_time() - start_time


@pytest.mark.parametrize(("prefix", "key"), [("", "content"), ("<think>", "content"), ("", "reasoning")])
def test_cpu_time_is_linear_in_the_reply_length(prefix, key):
    token_delta = {key: "x" * 100}
    short_seconds = measure_cpu_seconds([{"content": prefix}, *[token_delta] * 2_000])
    long_seconds = measure_cpu_seconds([{"content": prefix}, *[token_delta] * 20_000])
    assert long_seconds < 30 * short_seconds
