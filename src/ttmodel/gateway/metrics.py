"""The Prometheus metrics of `/metrics`. Only the models of the routing table have series."""

import threading

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from ttmodel.gateway.routes import ReplicasByModel

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    """The gateway's thread-safe metrics. Samples for a model that is not in the routing table are dropped."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._table: ReplicasByModel = {}
        self._registry = registry = CollectorRegistry()
        self._requests = Counter("tt_model_requests", "Requests for the model.", ["model"], registry=registry)
        self._errors = Counter(
            "tt_model_errors",
            "Requests that ended in a 4xx status (client), or in a 5xx status or a broken reply (server).",
            ["model", "kind"],
            registry=registry,
        )
        self._first_byte = Histogram(
            "tt_model_time_to_first_byte_seconds",
            "Time from having read a request to the first byte of a successful reply's body.",
            ["model"],
            buckets=_BUCKETS,
            registry=registry,
        )
        self._ready = Gauge("tt_model_ready_replicas", "Replicas that take requests.", ["model"], registry=registry)
        self._restarts = Counter("tt_model_restarts", "Restarts of the model's replicas.", ["model"], registry=registry)

    def update_series(self, table: ReplicasByModel) -> None:
        """Start the series of the new models in `table` at zero, and remove those of removed models."""
        with self._lock:
            for model in table.keys() - self._table.keys():
                for metric, labels in self._list_series(model):
                    metric.labels(*labels)
            for model in self._table.keys() - table.keys():
                for metric, labels in self._list_series(model):
                    metric.remove(*labels)
            self._table = table

    def count_request(self, model: str) -> None:
        """Count one request for `model`."""
        self._increment_counter(self._requests, model)

    def count_error(self, model: str, status: int) -> None:
        """Count one client error or server error of `model`, depending on the HTTP `status`."""
        self._increment_counter(self._errors, model, "server" if status >= 500 else "client")

    def count_restart(self, model: str) -> None:
        """Count one restart of a replica of `model`."""
        self._increment_counter(self._restarts, model)

    def observe_first_byte(self, model: str, seconds: float) -> None:
        """Record the time to the first byte of a successful response of `model`."""
        with self._lock:
            if model in self._table:
                self._first_byte.labels(model).observe(seconds)

    def render(self) -> bytes:
        """Return the metrics in the Prometheus text format."""
        ready_counts = {}
        for model, replicas in self._table.items():
            ready_counts[model] = sum(replica.is_available() for replica in replicas)
        with self._lock:
            for model in ready_counts.keys() & self._table.keys():
                self._ready.labels(model).set(ready_counts[model])
            return generate_latest(self._registry)

    def _increment_counter(self, counter: Counter, model: str, *labels: str) -> None:
        with self._lock:
            if model in self._table:
                counter.labels(model, *labels).inc()

    def _list_series(self, model: str) -> list[tuple[Counter | Gauge | Histogram, tuple[str, ...]]]:
        return [
            (self._requests, (model,)),
            (self._errors, (model, "client")),
            (self._errors, (model, "server")),
            (self._first_byte, (model,)),
            (self._ready, (model,)),
            (self._restarts, (model,)),
        ]
