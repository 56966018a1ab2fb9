"""The conditions under which a server counts as ready."""

from dataclasses import dataclass

from ttmodel.manifest.kinds import KINDS, Kind
from ttmodel.manifest.model import Manifest

DEFAULT_HEALTH_PATH = "/health"


@dataclass(frozen=True)
class ReadinessProbe:
    """A ready line, a health path, or both. Either one is sufficient."""

    kind: Kind
    ready_line: str | None
    """The text that the server logs. It must also respond on its port."""
    health_path: str | None
    """The path that responds with 200."""

    @property
    def path(self) -> str:
        return self.health_path or DEFAULT_HEALTH_PATH

    def is_ready_status(self, status: int | None) -> bool:
        """Return whether the HTTP `status` of `path` proves readiness without the ready line."""
        return self.health_path is not None and status == 200

    def is_responding_status(self, status: int | None) -> bool:
        """Return whether `status` is from a working server. A server with a ready line need not have the route."""
        if self.ready_line:
            return status not in (None, 503)
        return status == 200

    @property
    def description(self) -> str:
        """The condition that a startup waits for, as a phrase for messages."""
        if self.ready_line and self.kind.serves_openai:
            return f"a response on {self.path}"
        conditions = []
        if self.health_path:
            conditions.append(f"a 200 on {self.health_path}")
        if self.ready_line:
            conditions.append(f"`{self.ready_line}` in the log")
        return " or ".join(conditions)


def get_readiness_probe(manifest: Manifest) -> ReadinessProbe:
    """Return the probe that `manifest` declares, or else the default probe of its kind."""
    kind = KINDS[manifest.kind]
    if manifest.extensions.health:
        return ReadinessProbe(kind, None, manifest.extensions.health)
    ready_line = manifest.runtime.get("ready_line")
    if kind.is_custom and ready_line:
        return ReadinessProbe(kind, ready_line, None)
    return ReadinessProbe(kind, kind.ready_line, None if kind.serves_openai else DEFAULT_HEALTH_PATH)
