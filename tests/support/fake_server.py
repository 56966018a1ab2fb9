"""The server inside the tiny image. It runs on the system's Python, and imports little to start fast.

It is called as `vllm`, `python -m uvicorn`, `python -m models.common.readiness_check.run_vllm_server`,
`http-server`, `llama-server` or `tt-smi`. The flag `--no-such-flag` is rejected as argparse rejects it.

As vLLM, it has the version of the image's `vllm-*.dist-info`, and knows `--shutdown-timeout` from 0.18. On SIGTERM its
engine gets that many seconds, by default none; then it logs that it killed the engine, and exits with 0. Its key guards
only /v1, it loads each `--middleware`, and `--uvicorn-log-level warning` hides its ready line.

Variables script the boot, in this order. Texts take backslash escapes, such as \\n and \\xff.
    STAND_IN_PRINT=TEXT       print this too
    STAND_IN_FLOOD=BYTES      print that much filler
    STAND_IN_DELAY=SECONDS    stay silent that long ("inf" for no limit) ...
    STAND_IN_BUSY=cache|cpu   ... growing /cache or burning CPU, rather than idle
    STAND_IN_CRASH=TEXT       print this root cause, then a long traceback, and exit 1
    STAND_IN_HANG=TEXT        print this, then sleep indefinitely
    STAND_IN_DEAF=1           print the ready line, but never listen
    STAND_IN_READY=TEXT       another ready line
    STAND_IN_SIGTERM=SECONDS  take that long to stop; "ignore" it; or "die" at once, with the devices open

Routes: /health, /v1/models, /v1/chat/completions (whose `echo` is the request), /invocations (the same),
and /inspect[?path=PATH], which no middleware sees. A chat request with `pause` takes that many seconds,
and one with `crash` ends the server.
/misbehave?HOW makes it `crash`, `stop-listening`, `hang` on every request, or `sicken` so that /health returns 503.
/ready returns 500 unless the last such request was /misbehave?recover, and /echo returns the request.

If the host's hugepages mount has a directory `chips`, the server and `tt-smi` lock their chips in it, as the
driver would, and add a line to `chips/events`. While a file `chips/slow` exists, a boot waits. With `chips/broken`,
it fails. It also fails if /cache/poison exists.
"""

import _thread
import importlib
import json
import os
import signal
import socket
import sys
import time

# Importing pathlib would slow every start.
# ruff: noqa: PTH102, PTH106, PTH110, PTH112, PTH113, PTH114, PTH115, PTH123, PTH208

RESPONSE_TEXT = "Hello from the stand-in."
CHIPS = "/dev/hugepages-1G/chips"
LISTENERS = []
DEVICE = [
    "Opening user mode device driver",
    "multidevice with {chips} devices and grid (1, {chips}) is created",
]
MODEL = [
    "INFO Loading safetensors checkpoint shards: 100% Completed",
    "WARNING Failed to create a fused kernel, using the plain one",
    "INFO KV cache size: 4,096 tokens",
    "INFO Warming up prefill",
]
ENGINE = ["INFO Initializing a V1 LLM engine", *DEVICE, *MODEL]
STARTED = ["INFO init engine (warmup model) took 0.01 s", "INFO Starting vLLM API server on port {port}"]
UVICORN = ["INFO:     Started server process [1]", "INFO:     Waiting for application startup."]
COMPLETE = "INFO:     Application startup complete."

# By caller: the lines before the scripted part, the lines after it, and the ready line.
STARTUP_LOGS = {
    "vllm": (ENGINE, STARTED + UVICORN, COMPLETE),
    "run_vllm_server": (ENGINE, STARTED, "Server ready after 0.1s"),
    "uvicorn": (
        [*UVICORN, DEVICE[0], "Fabric initialized on {chips} devices", "Loading weights"],
        [],
        COMPLETE,
    ),
    "llama-server": (["srv    load_model: loading model"], [], "srv  llama_server: listening on http://0.0.0.0"),
    "http-server": (['{{"event": "loading"}}'], [], '{"event": "ready"}'),
}
VLLM = ("vllm", "run_vllm_server")
FORCED_KILL = (
    b"WARNING 01-02 03:04:05 [utils.py:1] [shutdown] Process manager: force killing remaining processes count=1"
)


def print_line(text):
    sys.stdout.buffer.write((text if isinstance(text, bytes) else text.encode()) + b"\n")
    sys.stdout.buffer.flush()


def get_setting(name):
    return os.environ.get(f"STAND_IN_{name}", "")


def get_scripted_text(name):
    return os.fsencode(get_setting(name)).decode("unicode_escape").encode("latin-1")


def get_flag_values(name):
    arguments = [
        part for argument in sys.argv for part in (argument.split("=", 1) if argument.startswith("--") else [argument])
    ]
    return [arguments[index + 1] for index, argument in enumerate(arguments[:-1]) if argument == name]


def get_flag(name):
    """Return the last value of the flag `name`, as argparse reads it."""
    return [None, *get_flag_values(name)][-1]


def get_vllm_version():
    names = sorted(name for directory in sys.path if os.path.isdir(directory) for name in os.listdir(directory))
    first = next(name for name in names if name.startswith("vllm-"))
    return tuple(map(int, first.removeprefix("vllm-").split(".")[:2]))


def list_nodes():
    directory = "/dev/tenstorrent"
    return sorted(int(name) for name in os.listdir(directory) if name.isdigit()) if os.path.isdir(directory) else []


def lock_chips(event):
    if not os.path.isdir(CHIPS):
        return
    import fcntl

    os.umask(0)
    for node in list_nodes():
        try:
            fcntl.flock(os.open(f"{CHIPS}/{node}", os.O_RDWR | os.O_CREAT), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            event = "collision"
    with open(f"{CHIPS}/events", "a") as events:
        events.write(json.dumps({"event": event, "uid": os.getuid(), "nodes": list_nodes()}) + "\n")


def count_boot():
    """Return the number of startups with this /cache, including this one, or None if it is not writable."""
    try:
        with open("/cache/boots", "ab") as boots:
            boots.write(b".")
            return boots.tell()
    except OSError:
        return None


def on_sigterm(program):
    if get_setting("SIGTERM") == "die":
        os._exit(128 + signal.SIGTERM)
    if get_setting("SIGTERM") != "ignore":
        needed, allowed = float(get_setting("SIGTERM") or 0), float("inf")
        if program in VLLM:
            allowed = int(get_flag("--shutdown-timeout") or 0) if get_vllm_version() >= (0, 18) else 5
        time.sleep(min(needed, allowed))
        os.write(1, b"Devices closed\n" if needed < allowed else FORCED_KILL + b"\n")
        os._exit(0)


def wait_silently(seconds, busy=""):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        if busy == "cache":
            with open("/cache/kernels", "ab") as kernels:
                kernels.write(bytes(1 << 14))
        if busy != "cpu":
            time.sleep(max(min(end - time.monotonic(), 0.05), 0))


def print_filler(size):
    line = b"INFO compiling kernel ".ljust(127, b".") + b"\n"
    lines = -(-size // len(line))
    for done in range(0, lines, 512):
        sys.stdout.buffer.write(line * min(512, lines - done))
    sys.stdout.buffer.flush()


def exit_with_traceback(cause):
    frames = b'  File "/opt/engine/wrapper.py", line 42, in launch\n    return start(*args)\n' * 150
    wrapper = b"RuntimeError: Engine core initialization failed. See root cause above.\n"
    sys.stderr.buffer.write(cause + b"\nTraceback (most recent call last):\n" + frames + wrapper)
    sys.exit(1)


def follow_script():
    if get_setting("PRINT"):
        print_line(get_scripted_text("PRINT"))
    print_filler(int(get_setting("FLOOD") or 0))
    wait_silently(float(get_setting("DELAY") or 0), get_setting("BUSY"))
    while os.path.exists(f"{CHIPS}/slow"):
        time.sleep(0.02)
    if os.path.exists(f"{CHIPS}/broken"):
        exit_with_traceback(b"ValueError: the chip is broken")
    if os.path.exists("/cache/poison"):
        exit_with_traceback(b"ValueError: a cached kernel is not valid")
    if get_setting("CRASH"):
        exit_with_traceback(get_scripted_text("CRASH"))
    if get_setting("HANG"):
        print_line(get_scripted_text("HANG"))
        wait_silently(float("inf"))


def probe_path(path):
    """Return the access of this process to `path`. `write` is tested by an attempt that changes nothing."""
    import hashlib

    info = {
        "exists": os.path.exists(path),
        "read": os.access(path, os.R_OK),
        "sha256": None,
        "entries": None,
    }
    info["symlink"] = os.readlink(path) if os.path.islink(path) else None
    if info["read"] and os.path.isdir(path):
        info["entries"] = sorted(os.listdir(path))
    elif info["read"] and os.path.isfile(path):
        digest = hashlib.sha256()
        with open(path, "rb") as file:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
        info["sha256"] = digest.hexdigest()
    try:
        if os.path.isdir(path):
            os.mkdir(f"{path}/.probe")
            os.rmdir(f"{path}/.probe")
        else:
            os.close(os.open(path, os.O_WRONLY))
    except OSError:
        return info | {"write": False}
    return info | {"write": True}


def decode_url_text(text):
    first, *rest = text.encode().split(b"%")
    return os.fsdecode(first + b"".join(bytes([int(part[:2], 16)]) + part[2:] for part in rest))


def complete_chat(request, model):
    if request.get("model", model) != model:
        return 404, {"error": {"message": f"The model `{request['model']}` does not exist.", "code": 404}}
    if request.get("crash"):
        os._exit(134)
    time.sleep(request.get("pause", 0))
    tokens = RESPONSE_TEXT.replace(" ", "\0 ").split("\0")
    usage = {"prompt_tokens": 1, "completion_tokens": len(tokens), "total_tokens": len(tokens) + 1}
    common = {"id": "chatcmpl-1", "created": int(time.time()), "model": model, "echo": request}
    common["system_fingerprint"] = os.environ.get("HOSTNAME")
    if not request.get("stream"):
        choice = {"index": 0, "message": {"role": "assistant", "content": RESPONSE_TEXT}, "finish_reason": "stop"}
        return 200, common | {"object": "chat.completion", "choices": [choice], "usage": usage}
    deltas = [{"role": "assistant", "content": ""}, *({"content": token} for token in tokens), {}]
    chunks = [
        {"choices": [{"index": 0, "delta": delta, "finish_reason": None if delta else "stop"}]} for delta in deltas
    ]
    if (request.get("stream_options") or {}).get("include_usage"):
        chunks.append({"choices": [], "usage": usage})
    events = [json.dumps(common | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks]
    return 200, "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"])


def run_middlewares(middlewares, method, path, headers):
    """Return the status with which an ASGI middleware intercepts the request, or None."""
    sent = []

    async def app(scope, receive, send):
        pass

    async def send(message):
        sent.append(message)

    for middleware in middlewares:
        app = middleware(app)
    pairs = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in headers.items()]
    for _ in app({"type": "http", "method": method, "path": path, "headers": pairs}, None, send).__await__():
        pass
    return sent[0]["status"] if sent else None


def route_request(method, target, headers, body, info, middlewares):  # noqa: C901
    path, _, query = target.partition("?")
    if path == "/misbehave":
        info["trouble"] = query
        if query == "stop-listening":
            LISTENERS[0].shutdown(socket.SHUT_RDWR)
        if query == "crash":
            print_line(f"RuntimeError: crashed on request, with the key {os.getenv('VLLM_API_KEY')}")
            os._exit(1)
        return 200, {}
    if info.get("trouble") == "hang":
        wait_silently(float("inf"))
    if path != "/inspect" and (status := run_middlewares(middlewares, method, path, headers)):
        return status, {"error": "Unauthorized"}
    key = info["program"] in VLLM and (get_flag("--api-key") or os.getenv("VLLM_API_KEY"))
    key = os.getenv("LLAMA_API_KEY") if info["program"] == "llama-server" else key
    if key and path.startswith("/v1") and headers.get("authorization") != f"Bearer {key}":
        return 401, {"error": "Unauthorized"}
    if path == "/health":
        return 503 if info.get("trouble") == "sicken" else 200, {}
    if path == "/ready":
        return 200 if info.get("trouble") == "recover" else 500, {}
    if path == "/echo":
        return 200, {"method": method, "query": query, "body": json.loads(body or "null")}
    if path == "/v1/models":
        return 200, {"object": "list", "data": [{"id": info["model"], "object": "model", "created": 0}]}
    if path in ("/v1/chat/completions", "/invocations"):
        try:
            return complete_chat(json.loads(body), info["model"])
        except ValueError:
            return 400, {"error": {"message": "The body is not JSON.", "code": 400}}
    if path == "/inspect":
        return 200, probe_path(decode_url_text(query.removeprefix("path="))) if query else info
    return 404, {"detail": "Not Found"}


def handle_connection(connection, info, middlewares):
    with connection, connection.makefile("rb") as stream:
        request_line = stream.readline().decode("latin-1").split()
        if len(request_line) != 3:
            return
        headers = {}
        while line := stream.readline().decode("latin-1").strip():
            name, _, value = line.partition(":")
            headers[name.lower()] = value.strip()
        request = stream.read(int(headers.get("content-length", 0)))
        status, reply = route_request(*request_line[:2], headers, request, info, middlewares)
        streamed = isinstance(reply, str)
        body = (reply if streamed else json.dumps(reply)).encode()
        head = (
            f"HTTP/1.1 {status} {'OK' if status == 200 else 'Refused'}\r\n"
            f"Content-Type: {'text/event-stream' if streamed else 'application/json'}\r\n"
            f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
        )
        connection.sendall(head.encode() + body)


def main(program):  # noqa: C901
    """Run as `program`. /inspect returns `info`, whose `argv` omits the program."""
    argv = sys.argv[1:]
    lock_chips("reset" if program == "tt-smi" else "boot")
    if program == "tt-smi":
        print_line(" ".join([program, *argv]))
        return
    sys.argv += (get_flag("--additional-server-args") or "").split()
    unknown = ["--no-such-flag", *(["--shutdown-timeout"] if program in VLLM and get_vllm_version() < (0, 18) else [])]
    for argument in set(unknown) & set(sys.argv):
        print(f"usage: {program} [-h]\n{program}: error: unrecognized arguments: {argument}", file=sys.stderr)
        sys.exit(2)
    signal.signal(signal.SIGTERM, lambda *_: on_sigterm(program))
    port = int(get_flag("--port") or get_flag("--service-port") or 8000)
    model = argv[1] if program == "vllm" and len(argv) > 1 else os.environ.get("HF_MODEL", "stand-in")
    info = {
        "program": program,
        "argv": argv,
        "env": dict(os.environ),
        "uid": os.getuid(),
        "gid": os.getgid(),
        "groups": os.getgroups(),
        "nodes": list_nodes(),
        "boots": count_boot(),
        "model": get_flag("--served-model-name") or get_flag("--alias") or model,
    }
    before, after, ready = STARTUP_LOGS[program]
    for line in before:
        if info["nodes"] or line not in DEVICE:
            print_line(line.format(chips=len(info["nodes"])))
    follow_script()
    for line in after:
        print_line(line.format(port=port))
    named = [path.rsplit(".", 1) for path in get_flag_values("--middleware")]
    middlewares = [getattr(importlib.import_module(module), name) for module, name in named]
    listener = None if get_setting("DEAF") else socket.create_server((get_flag("--host") or "0.0.0.0", port))
    if program != "vllm" or get_flag("--uvicorn-log-level") != "warning":
        print_line(get_scripted_text("READY") or ready)
    if listener is None:
        wait_silently(float("inf"))
    LISTENERS.append(listener)
    while True:
        try:
            _thread.start_new_thread(handle_connection, (listener.accept()[0], info, middlewares))
        except OSError:
            if info.get("trouble") != "stop-listening":
                raise
            wait_silently(float("inf"))
