"""A server with known timing: python timed_server.py TTFT TPOT [PORT], in seconds. It prints its port.

Each token is scheduled at a fixed time after the arrival of its request. The server is minimal, so that it can sustain
many streams.
"""

import asyncio
import json
import re
import sys

TTFT_SECONDS = float(sys.argv[1])
TPOT_SECONDS = float(sys.argv[2])
STREAM_HEADERS = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"


def encode_chunk(**fields):
    common_fields = {"id": "cmpl-" + "0" * 32, "object": "text_completion", "created": 1, "model": "timed"}
    event = f"data: {json.dumps(common_fields | fields)}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(event), event)


TOKEN_CHOICE = {"index": 0, "text": " token", "logprobs": None, "finish_reason": None}
TOKEN_CHUNK = encode_chunk(choices=[TOKEN_CHOICE], usage=None)
FINAL_CHUNKS = b"e\r\ndata: [DONE]\n\n\r\n0\r\n\r\n"


class CompletionProtocol(asyncio.Protocol):
    """Streams completions on one connection, and responds to any other request with the model list."""

    def connection_made(self, transport):
        self.transport = transport
        self.buffer = b""
        self.loop = asyncio.get_running_loop()

    def data_received(self, data):
        self.buffer += data
        headers, separator, body = self.buffer.partition(b"\r\n\r\n")
        content_length = re.search(rb"(?i)content-length: (\d+)", headers)
        if not separator or (content_length and len(body) < int(content_length[1])):
            return
        self.buffer = b""
        if b"/v1/completions" not in headers:
            models = b'{"data": [{"id": "timed"}]}'
            self.transport.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(models), models))
            return
        self.first_token_time = self.loop.time() + TTFT_SECONDS
        self.max_tokens = int(re.search(rb'"max_tokens": ?(\d+)', body)[1])
        self.transport.write(STREAM_HEADERS)
        self.loop.call_at(self.first_token_time, self.send_token, 1)

    def send_token(self, token_count):
        if token_count < self.max_tokens:
            self.transport.write(TOKEN_CHUNK)
            self.loop.call_at(self.first_token_time + token_count * TPOT_SECONDS, self.send_token, token_count + 1)
        else:
            usage_chunk = encode_chunk(choices=[], usage={"completion_tokens": token_count})
            self.transport.write(TOKEN_CHUNK + usage_chunk + FINAL_CHUNKS)


async def main():
    # PORT is passed only in a container.
    address = ("0.0.0.0", int(sys.argv[3])) if sys.argv[3:] else ("127.0.0.1", 0)
    server = await asyncio.get_running_loop().create_server(CompletionProtocol, *address, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    print("listening", flush=True)
    await server.serve_forever()


asyncio.run(main())
