"""The Docker library's client, with a timeout that depends on the request."""

from typing import Any

from docker import APIClient
from requests import Response

READ_TIMEOUT_SECONDS = 20
WRITE_TIMEOUT_SECONDS = 120


class EngineSession(APIClient):
    """Gives a query `READ_TIMEOUT_SECONDS`. A change, an export or a followed log may take longer."""

    def request(self, method: str, url: str, **options: Any) -> Response:  # type: ignore[override]
        # The proxy and the CA bundle in the environment are for the internet, and would replace the engine's CA.
        self.trust_env = False
        is_export = url.endswith("/get")  # The engine writes all of an image to its disk before it sends any of it.
        if method == "GET" and not is_export and not (options.get("params") or {}).get("follow"):
            options["timeout"] = READ_TIMEOUT_SECONDS
        return super().request(method, url, **options)
