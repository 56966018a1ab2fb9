"""Forwards a request for a model to one of its replicas, and the response to the client."""

import asyncio
import logging
import threading
import time

import aiohttp
from aiohttp import web

from ttmodel.gateway.bodies import MemoryBudget, RequestBody
from ttmodel.gateway.errors import (
    GatewayHttpError,
    create_bad_gateway_error,
    create_unavailable_error,
    create_unknown_model_error,
)
from ttmodel.gateway.limits import Limits
from ttmodel.gateway.metrics import Metrics
from ttmodel.gateway.model_field import ModelField, find_model
from ttmodel.gateway.responses import TruncatedResponseError, forward_response
from ttmodel.gateway.routes import RoutingTable
from ttmodel.gateway.upstream import NoResponseError, RequestNotAcceptedError, Sessions, UpstreamAttempt
from ttmodel.gateway.yield_timer import YieldTimer

logger = logging.getLogger(__name__)


class Relay:
    """Proxies requests to replicas, and fails over if a replica did not accept a request."""

    def __init__(
        self, routes: RoutingTable, metrics: Metrics, sessions: Sessions, limits: Limits, stop: threading.Event
    ) -> None:
        self._routes = routes
        self._metrics = metrics
        self._sessions = sessions
        self._limits = limits
        self._memory_budget = MemoryBudget(limits)
        self._stop_event = stop
        self._scan_lock = asyncio.Lock()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        """Forward `request` to a replica of the model that its body names, and stream the response."""
        body = RequestBody(self._memory_budget, self._limits)
        try:
            await body.read(request)
            field = await find_model(body.data, request.headers.get("Content-Type", ""), YieldTimer(self._scan_lock))
            model = self._routes.resolve(field.requested)
            if model is None:
                raise create_unknown_model_error(field.requested)
            self._metrics.count_request(model)
            try:
                response = await self._try_replicas(model, request, body, field)
            except (GatewayHttpError, TruncatedResponseError) as error:
                status = error.status if isinstance(error, GatewayHttpError) else 502
                self._metrics.count_error(model, status)
                raise
            if response.status >= 400:
                self._metrics.count_error(model, response.status)
            return response
        finally:
            body.discard()

    async def _try_replicas(
        self, model: str, request: web.BaseRequest, body: RequestBody, field: ModelField
    ) -> web.StreamResponse:
        start_time = time.monotonic()
        attempted_names = set[str]()
        while replica := self._routes.acquire(model, attempted_names):
            try:
                attempted_names.add(replica.name)
                field.set(replica.get_model_name(field.requested))
                attempt = UpstreamAttempt(replica, request, body.data)
                async with await attempt.send(self._sessions) as upstream_response:
                    if attempt.sent_at is not None:
                        body.discard()
                    return await self._relay_response(model, request, upstream_response, start_time)
            except RequestNotAcceptedError as reason:
                logger.warning("Replica %s of `%s` did not accept a request: %s.", replica.name, model, reason)
            except NoResponseError as reason:
                logger.warning("Replica %s of `%s` failed a request: %s.", replica.name, model, reason)
                raise create_bad_gateway_error(f"The server of `{model}` failed: {reason}.") from None
            except TruncatedResponseError:
                logger.warning("Replica %s of `%s` broke off a reply.", replica.name, model)
                raise
            finally:
                self._routes.release(replica)
        raise create_unavailable_error(f"No replica of `{model}` is ready. Try again later.")

    async def _relay_response(
        self, model: str, request: web.BaseRequest, upstream_response: aiohttp.ClientResponse, start_time: float
    ) -> web.StreamResponse:
        if 300 <= upstream_response.status < 400:
            raise NoResponseError("it responded with a redirect, which the gateway does not follow")

        def on_first_byte() -> None:
            if upstream_response.ok:
                self._metrics.observe_first_byte(model, time.monotonic() - start_time)

        return await forward_response(
            upstream_response, request, on_first_byte, keep_alive=not self._stop_event.is_set()
        )
