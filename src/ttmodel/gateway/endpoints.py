"""Authenticates requests, and dispatches them by path."""

import re
import time
from urllib.parse import unquote

from aiohttp import web

from ttmodel.gateway.errors import GatewayHttpError, create_unknown_model_error
from ttmodel.gateway.keys import KeyStore
from ttmodel.gateway.metrics import CONTENT_TYPE, Metrics
from ttmodel.gateway.relay import Relay
from ttmodel.gateway.routes import RoutingTable

_MODELS_PATH = "/v1/models"
# No server can read such a target as a path outside /v1/, however it decodes and normalizes it.
_RELAYED_TARGET = re.compile(r"/v1(/[\w-][\w.:-]*)+(\?[!\"$-~]*)?", re.ASCII)


class Endpoints:
    """The gateway's HTTP routes."""

    def __init__(self, routes: RoutingTable, keys: KeyStore, metrics: Metrics, relay: Relay) -> None:
        self._routes = routes
        self._keys = keys
        self._metrics = metrics
        self._relay = relay
        self._start_time = int(time.time())

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        """Return the response to `request`. Every path but `/health` requires authorization."""
        path = request.raw_path.partition("?")[0]
        if path == "/health":
            _require_method(request, "GET", "HEAD")
            return web.json_response({"status": "ok"})
        self._check_key(request)
        if path == "/metrics":
            _require_method(request, "GET", "HEAD")
            return web.Response(body=self._metrics.render(), headers={"Content-Type": CONTENT_TYPE})
        if path == _MODELS_PATH:
            _require_method(request, "GET", "HEAD")
            models = [self._describe_model(model) for model in self._routes.list_models()]
            return web.json_response({"object": "list", "data": models})
        if path.startswith(f"{_MODELS_PATH}/") and request.method != "POST":
            _require_method(request, "GET", "HEAD")
            name = unquote(path.removeprefix(f"{_MODELS_PATH}/"))
            model = self._routes.resolve(name)
            if model is None:
                raise create_unknown_model_error(name)
            return web.json_response(self._describe_model(model))
        if not _RELAYED_TARGET.fullmatch(request.raw_path):
            raise GatewayHttpError(404, "unknown_url", "There is no such path. The API is under `/v1/`.")
        _require_method(request, "POST")
        return await self._relay.handle(request)

    def _check_key(self, request: web.BaseRequest) -> None:
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        bearer_key = key.strip() if scheme.lower() == "bearer" else None
        if not self._keys.is_authorized(bearer_key):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise GatewayHttpError(401, "invalid_api_key", message, {"WWW-Authenticate": "Bearer"})

    def _describe_model(self, model: str) -> dict[str, object]:
        return {"id": model, "object": "model", "created": self._start_time, "owned_by": "tt-model"}


def _require_method(request: web.BaseRequest, *methods: str) -> None:
    if request.method not in methods:
        message = f"This path takes only {' and '.join(methods)} requests."
        raise GatewayHttpError(405, "method_not_allowed", message, {"Allow": ", ".join(methods)})
