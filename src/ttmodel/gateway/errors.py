"""The errors that the gateway itself returns, in OpenAI's format."""

from collections.abc import Mapping

from aiohttp import web

RETRY_AFTER_SECONDS = 5


class GatewayHttpError(Exception):
    """Ends a request with an HTTP error. The client sees `message`."""

    def __init__(self, status: int, code: str, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.headers = headers

    def to_response(self) -> web.Response:
        """Return the JSON error response."""
        error_type = "server_error" if self.status >= 500 else "invalid_request_error"
        error = {"message": str(self), "type": error_type, "param": None, "code": self.code}
        return web.json_response({"error": error}, status=self.status, headers=self.headers)


def create_invalid_body_error(message: str) -> GatewayHttpError:
    """Return the 400 error for an invalid request body."""
    return GatewayHttpError(400, "invalid_body", message)


def create_unavailable_error(message: str) -> GatewayHttpError:
    """Return the 503 error for a request that no server has processed, so that the client can safely retry it."""
    return GatewayHttpError(503, "service_unavailable", message, {"Retry-After": str(RETRY_AFTER_SECONDS)})


def create_bad_gateway_error(message: str) -> GatewayHttpError:
    """Return the 502 error for a request that a server failed."""
    return GatewayHttpError(502, "bad_gateway", message)


def create_unknown_model_error(name: str) -> GatewayHttpError:
    """Return the 404 error for a model `name` that is unknown or ambiguous."""
    message = f"The model `{name}` does not exist, or several have that name. `GET /v1/models` lists the models."
    return GatewayHttpError(404, "model_not_found", message)
