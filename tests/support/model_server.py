"""An OpenAI-compatible server whose "model" is a few rules: it passes every check, unless it is given a defect.

A token is a word. It runs in a thread of the tests, or as `vllm` in the tiny image (`top=AS_VLLM`), where
MODEL_DEFECT, MODEL_TTFT and MODEL_TPOT set it up. So it imports only what that image has.
"""

import _thread
import json
import os
import re
import signal
import socket
import sys
import time

MODEL = "rules"
CAPITALS = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo"}


class HttpError(Exception):
    """An HTTP status and its message."""


class ModelServer:
    """`requests` has each (path, body). `fault(number, body)` may name a defect for one completion."""

    def __init__(self, defect=None, *, ttft=0, tpot=0, context=4096, key=None, fault=None, address=("127.0.0.1", 0)):
        self.defect, self.ttft, self.tpot, self.context, self.key, self.fault = defect, ttft, tpot, context, key, fault
        self.requests, self.open, self.max_concurrency = [], 0, 0
        self._lock, self._count, self._cached = _thread.allocate_lock(), 0, {}
        self._listener = socket.create_server(address, backlog=512)
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"

    def __enter__(self):
        _thread.start_new_thread(self.run, ())
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        if self._listener.fileno() >= 0:
            self._listener.shutdown(socket.SHUT_RDWR)
            self._listener.close()

    def list_completions(self):
        return [body for path, body in self.requests if path == "/v1/completions"]

    def run(self):
        try:
            while True:
                _thread.start_new_thread(self._handle_connection, (self._listener.accept()[0],))
        except OSError:
            return

    def _handle_connection(self, connection):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with connection, connection.makefile("rb") as stream:
            path, headers = (stream.readline().decode().split() or ["", ""])[1], {}
            while line := stream.readline().decode().strip():
                headers[line.partition(":")[0].lower()] = line.partition(":")[2].strip()
            body = json.loads(stream.read(int(headers.get("content-length", 0))) or "{}")
            try:
                for data in self._generate_response(path, headers, body):
                    connection.sendall(data.encode())
                if self.defect == "closes unannounced" and body.get("stream"):
                    connection.recv(1)  # As with llama.cpp, the close crosses the next request.
            except OSError:
                return

    def _generate_response(self, path, headers, body):
        with self._lock:
            self.requests.append((path, body))
            number = self._count = self._count + ("completions" in path)
        defect = (self.fault and "completions" in path and self.fault(number, body)) or self.defect
        try:
            if self.key and path.startswith("/v1") and headers.get("authorization") != f"Bearer {self.key}":
                raise HttpError(401, "Unauthorized")
            status, reply = 200, self._route_request(path, body, defect, number)
        except HttpError as error:
            status, reply = error.args[0], {"error": {"message": error.args[1]}}
        kind = "application/json" if isinstance(reply, dict) else "text/event-stream"
        head = f"HTTP/1.1 {status} -\r\nContent-Type: {kind}\r\n"
        if defect == "closes unannounced" and not isinstance(reply, dict):
            text = "".join(reply)
            yield f"{head}Content-Length: {len(text)}\r\n\r\n{text}"
            return
        yield f"{head}Connection: close\r\n\r\n"
        yield from [json.dumps(reply)] if isinstance(reply, dict) else reply

    def _route_request(self, path, body, defect, number):
        if path in ("/health", "/v1/models"):
            return {"data": [{"id": MODEL, "max_model_len": self.context}]}
        if path == "/detokenize" and self.defect != "no detokenize":
            return {"prompt": "".join(f" t{token}" for token in body["tokens"])}
        if path == "/v1/responses" and defect != "no responses":
            message = {"type": "message", "content": [{"type": "output_text", "text": describe_capital(body["input"])}]}
            return {"status": "completed", "output": [{"type": "reasoning"}, message][defect == "no reasoning item" :]}
        if path == "/v1/embeddings":
            return self._compute_embedding(body, defect)
        if defect == "no chat" or path not in ("/v1/completions", "/v1/chat/completions"):
            raise HttpError(404, "Not Found")
        if defect == "dies":
            os._exit(1)
        if defect == "http 500" or (defect == "one at a time" and self.open and "prompt" in body):
            raise HttpError(500, "the engine is busy")
        prompt = body.get("prompt") or " ".join(message["content"] for message in body["messages"])
        length = self._validate_prompt(prompt, body, defect)
        tokens, message = (
            self._generate_chat(prompt, body, defect, number)
            if "messages" in body
            else (generate_completion(body, defect, number), {})
        )
        is_truncated = len(tokens) >= body["max_tokens"]
        tokens = tokens[: len(tokens) if defect == "ignores max_tokens" else body["max_tokens"]]
        finish = "length" if is_truncated else "tool_calls" if "tool_calls" in message else "stop"
        usage = {"prompt_tokens": length, "completion_tokens": len(tokens)}
        if body.get("stream"):
            return self._stream_events(body, tokens, message, finish, usage, defect)
        text = "".join(tokens)
        content = {"message": {"content": text, **message}} if "messages" in body else {"text": text}
        return {"choices": [{**content, "finish_reason": finish}], "usage": usage}

    def _compute_embedding(self, body, defect):
        if "input" not in body or defect == "http 500":
            raise HttpError(500 if "input" in body else 400, "no embedding")
        with self._lock:
            self.open += 1
            self.max_concurrency = max(self.max_concurrency, self.open)
        time.sleep(self.ttft)
        with self._lock:
            self.open -= 1
        return {"input": body["input"], "size": 12 if defect == "wrong answer" else 384}

    def _validate_prompt(self, prompt, body, defect):
        length = len(prompt.split() if isinstance(prompt, str) else prompt)
        if defect == "small vocabulary" and max(prompt) > 255:
            raise HttpError(400, f"Token id {max(prompt)} is out of vocabulary")
        if length + body["max_tokens"] > self.context - 8 * (defect == "short context") and defect != "no limit":
            raise HttpError(500 if defect == "500 past the limit" else 400, "the prompt is too long")
        return length

    def _generate_chat(self, prompt, body, defect, number):
        message = {"reasoning": "Let me think."}
        if defect == "no reasoning" or (defect == "reasons only if asked" and not re.search("Mira|pens", prompt)):
            message = {}
        has_tool_result = body["messages"][-1]["role"] == "tool"
        if body.get("tools") and not has_tool_result:
            name, arguments = self._choose_tool_call(body["messages"][-1]["content"], prompt, defect)
            return [], message | {"tool_calls": [{"id": "c1", "function": {"name": name, "arguments": arguments}}]}
        if has_tool_result:
            result = json.loads(body["messages"][-1]["content"])
            text = f"It is {'mild' if defect == 'ignores tool results' else result['celsius']}."
        elif "vault" in prompt:
            text = self._find_vault_code(prompt, defect)
        elif "Mira" in prompt:
            keys = (
                ["name", "age"]
                if defect == "ignores schemas"
                else body["response_format"]["json_schema"]["schema"]["required"]
            )
            text = json.dumps(dict(zip(keys, ["Mira", 34], strict=True)))
        elif "story" in prompt:
            text = f"Once there were {number if defect == 'not repeatable' else 7} keepers."
        elif "France" in prompt and defect in ("wrong answer", "leaks markers", "echoes chat"):
            text = {"wrong answer": "Lyon.", "leaks markers": "Paris<|end|>", "echoes chat": f"{prompt} Paris"}[defect]
        else:
            text = "391 pens." if "pens" in prompt else describe_capital(prompt)
        tokens = re.findall(r" ?\S+", text)
        min_token_count = (
            body["max_tokens"] if defect == "rambles" else body.get("min_tokens", 0) * (defect != "ignores min_tokens")
        )
        return tokens + [" indeed"] * (min_token_count - len(tokens)), message

    def _choose_tool_call(self, request, prompt, defect):
        if "ZIP" in request:
            if defect == "500 for one schema":
                raise HttpError(500, "unexpected token before the start token")
            return "record_temperature", '{"zip_code": "02139", "degrees": 68, "unit": "F"}'
        if "SKU" in request:
            items = [{"sku": "KB-7", "quantity": 3}, {"sku": "MS-9", "quantity": 12}]
            return "place_order", json.dumps({"items": json.dumps(items) if defect == "flattens arguments" else items})
        if "alarms" in request:
            return "list_alarms", "{}"
        city = request.split()[-1].rstrip("?")
        return "get_weather", json.dumps({"city": "Oslo" if defect == "mixes up a batch" and city == "Lima" else city})

    def _find_vault_code(self, prompt, defect):
        tokens = prompt.split()
        visible_tokens = tokens[-self.context * 8 // 10 :] if defect == "forgets the start" else tokens
        code = re.search(r"vault is (\d+)|$", " ".join(visible_tokens))[1] or "I do not know"
        if defect == "stale cache":
            return self._cached.setdefault(re.sub(r"\d+", "", prompt) if code != "99999" else "", code)
        return code

    def _stream_events(self, body, tokens, message, finish, usage, defect):
        def format_event(**fields):
            return f"data: {json.dumps(fields)}\r\n\r\n"

        chat, start_time = "messages" in body, time.monotonic()
        if defect in ("echoes", "no detokenize"):
            tokens[0] = "".join(f" t{token}" for token in body["prompt"])
        if defect == "echoes slowly":
            tokens = [f" t{token}" for token in body["prompt"]] + tokens
        if defect == "buffers" and "Italy" in str(body):
            tokens = ["".join(tokens)]
        deltas = [{"content": token} for token in tokens]
        for call in message.get("tool_calls", ()):
            first, *rest = re.findall(".{1,5}", call["function"]["arguments"])
            deltas = [{"tool_calls": [{"index": 0, "id": "c1", "function": call["function"] | {"arguments": first}}]}]
            rest = rest[: -1 if defect == "drops a delta" else None]
            deltas += [{"tool_calls": [{"index": 0, "function": {"arguments": part}}]} for part in rest]
        with self._lock:
            self.open += 1
            self.max_concurrency = max(self.max_concurrency, self.open)
        try:
            time.sleep(0.02 * (defect == "one at a time") + 600 * (defect == "hangs"))
            for index, delta in enumerate(deltas):
                if index == 2 and defect in ("breaks off", "error event"):
                    yield (
                        format_event(error={"message": "out of memory"}) + "data: [DONE]\n\n"
                        if defect == "error event"
                        else ""
                    )
                    return
                time.sleep(max(0, start_time + self.ttft + index * self.tpot - time.monotonic()))
                piece = {"delta": delta} if chat else {"text": delta["content"]}
                yield format_event(choices=[piece | {"finish_reason": finish if index == len(deltas) - 1 else None}])
        finally:
            with self._lock:
                self.open -= 1
        yield format_event(choices=[], usage=usage) + "data: [DONE]\n\n" * (defect != "no [DONE]")


def describe_capital(question):
    return next((f"The capital is {city}." for country, city in CAPITALS.items() if country in question), "Well.")


def generate_completion(body, defect, number):
    options = {key: value for key, value in body.items() if defect != f"ignores {key}"}
    count = 1 if defect == "short" else options.get("max_tokens", 16)
    narrowed = options.get("top_k") == 1 or options.get("top_p", 1) < 0.01 or options.get("min_p", 0) > 0.9
    start = 13 + (100 * options.get("seed", number) if options.get("temperature") and not narrowed else 0)
    start += 50 * bool(options.get("logit_bias") or options.get("frequency_penalty"))
    text = "".join(f" {start + index}," for index in range(count))
    for stop in options.get("stop", ()):
        text = text.partition(stop)[0]
    return re.findall(r" ?\S+| $", text)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    server = ModelServer(
        os.environ.get("MODEL_DEFECT"),
        ttft=float(os.environ.get("MODEL_TTFT", 0)),
        tpot=float(os.environ.get("MODEL_TPOT", 0)),
        key=os.environ.get("VLLM_API_KEY"),
        address=("", int(sys.argv[sys.argv.index("--port") + 1])),
    )
    print(f"Running on {socket.gethostname()} with the key {server.key}.", os.environ.get("MODEL_PRINT", ""))
    print("INFO:     Application startup complete.", flush=True)
    server.run()

with open(__file__) as source:  # noqa: PTH123
    AS_VLLM = {"/usr/local/bin/vllm": f"#!/usr/bin/python3\n{source.read()}"}
