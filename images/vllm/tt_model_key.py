"""Makes vLLM require its API key on every route except /health and /metrics. By default it protects only a few.

As a program, this takes its source text and a command. It makes the source importable, and runs the command.
"""

import hmac
import os
import sys

PUBLIC_PATHS = ("/health", "/metrics", "/metrics/")


def get_api_keys() -> list:
    """Return the values of the last --api-key, or else VLLM_API_KEY, as vLLM does."""
    keys = []
    is_key_argument = False
    for argument in sys.argv:
        if argument.startswith("-"):
            flag, _, value = argument.partition("=")
            is_key_argument = flag.replace("_", "-").startswith("--api-k")
            if is_key_argument:
                keys = [value]
        elif is_key_argument:
            keys.append(argument)
    if not keys:
        keys = [os.environ.get("VLLM_API_KEY")]
    return [os.fsencode(key) for key in keys if key]


def is_public_request(scope) -> bool:
    if scope["type"] != "http":
        return False
    root_path = scope.get("root_path", "")
    if any(scope["path"] in (path, root_path + path) for path in PUBLIC_PATHS):
        return True
    # A browser sends no key with a CORS preflight request. vLLM responds to it before it reaches a route.
    headers = dict(scope["headers"])
    return scope["method"] == "OPTIONS" and b"origin" in headers and b"access-control-request-method" in headers


class RequireKey:
    """An ASGI middleware that requires an API key. If none is configured, only public requests are accepted."""

    def __init__(self, app):
        self.app = app
        self.keys = get_api_keys()

    async def __call__(self, scope, receive, send):
        if scope["type"] == "lifespan" or is_public_request(scope) or self.has_valid_key(scope):
            await self.app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": 1008})
        else:
            headers = [(b"content-type", b"application/json"), (b"www-authenticate", b"Bearer")]
            await send({"type": "http.response.start", "status": 401, "headers": headers})
            await send({"type": "http.response.body", "body": b"""{"error": "Unauthorized"}"""})

    def has_valid_key(self, scope) -> bool:
        authorization = dict(scope["headers"]).get(b"authorization", b"")
        scheme, _, token = authorization.partition(b" ")
        return scheme.lower() == b"bearer" and any(hmac.compare_digest(token, key) for key in self.keys)


def main(source: str, command: list) -> None:
    arguments = " ".join(command).replace("_", "-").split()
    if "--grpc" in arguments or os.environ.get("VLLM_USE_RUST_FRONTEND", "0") != "0":
        sys.exit("tt-model: error: with --grpc or VLLM_USE_RUST_FRONTEND, a key cannot guard every route. Remove it.")
    if not os.environ.get("VLLM_API_KEY") and not any(argument.startswith("--api-k") for argument in arguments):
        sys.exit("tt-model: error: VLLM_API_KEY is empty. Set the key, and start the server again.")
    parent = "/tmp" if os.access("/tmp", os.W_OK) else "/dev/shm"
    directory = f"{parent}/tt-model-{os.urandom(8).hex()}"
    os.mkdir(directory, 0o700)
    with open(f"{directory}/tt_model_key.py", "w") as module_file:
        module_file.write(source)
    os.environ["PYTHONPATH"] = ":".join(filter(None, (os.environ.get("PYTHONPATH"), directory)))
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
