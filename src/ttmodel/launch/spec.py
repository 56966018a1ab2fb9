"""What a user requests of a server: the settings that its container stores, and the options of one command."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ttmodel.launch import labels


@dataclass(frozen=True)
class StackMembership:
    """The stack that a replica belongs to, the directory of that stack's state, and the replica's model."""

    name: str
    directory: str
    model: str

    def to_labels(self) -> dict[str, str]:
        """Return the container labels that record the membership."""
        return {labels.STACK: self.name, labels.STACK_DIRECTORY: self.directory, labels.MODEL: self.model}


@dataclass(frozen=True)
class ServerSpec:
    """The settings of a server. Its container is their only record, so no secret is written to a file."""

    profile: str | None = None
    name: str | None = None
    port: int | None = None
    host: str | None = None
    device_ids: Sequence[int] | None = None
    args: Sequence[str] = ()
    env: Mapping[str, str | None] = field(default=frozendict(), repr=False)
    """A variable whose value is None is a secret, which comes from `secrets` or from the user's environment."""
    online: bool = False
    with_token: bool = False
    restart: bool = False
    force: bool = False
    weights: bool = True
    published_cache: bool = True
    secrets: Mapping[str, str] = field(default=frozendict(), repr=False)
    """The secrets that were generated, or that come from the container that this spec was decoded from."""
    stack: StackMembership | None = None

    @classmethod
    def from_options(
        cls,
        *,
        profile: str | None = None,
        name: str | None = None,
        port: int | None = None,
        host: str | None = None,
        device_id: int | Sequence[int] | None = None,
        args: Sequence[str] | None = None,
        env: Mapping[str, str | None] | None = None,
        online: bool = False,
        with_token: bool = False,
        restart: bool = False,
        force: bool = False,
        no_weights: bool = False,
        no_published_cache: bool = False,
    ) -> ServerSpec:
        """Return the spec for the options of `serve` or `restart`, which have these names."""
        if isinstance(args, str):
            raise TypeError("args must be a sequence of strings, such as ['--seed', '7']")
        if isinstance(device_id, int):
            device_id = [device_id]
        return cls(
            profile=profile,
            name=name,
            port=port,
            host=host,
            device_ids=sorted(set(device_id)) if device_id else None,
            args=tuple(args or ()),
            env=dict(env or {}),
            online=online,
            with_token=with_token,
            restart=restart,
            force=force,
            weights=not no_weights,
            published_cache=not no_published_cache,
        )

    @property
    def has_explicit_settings(self) -> bool:
        """Whether it sets an option that keeps `serve` from inheriting the settings of an exited server."""
        return any((self.port, self.host, self.device_ids, self.args, self.env, self.online, self.with_token))

    def merge(self, changes: ServerSpec, *, clear_args: bool = False) -> ServerSpec:
        """Return this spec with `changes` applied.

        Variables are merged by name. The arguments of `changes` replace these if it has any, or if `clear_args` is set.
        """
        return replace(
            changes,
            profile=changes.profile or self.profile,
            name=self.name,
            port=changes.port or self.port,
            host=changes.host or self.host,
            device_ids=changes.device_ids or self.device_ids,
            args=changes.args if changes.args or clear_args else self.args,
            env={**self.env, **changes.env},
            online=changes.online or self.online,
            restart=changes.restart or self.restart,
            force=changes.force or self.force,
            weights=changes.weights and self.weights,
            published_cache=changes.published_cache and self.published_cache,
            secrets={name: value for name, value in self.secrets.items() if name not in changes.env},
            stack=changes.stack or self.stack,
        )


@dataclass(frozen=True)
class StartOptions:
    """How one command starts a server and waits for it. The server does not store these options."""

    wait: bool = False
    """Whether to wait for devices that are in use."""
    detach: bool = False
    follow: bool = False
    timeout: float | None = None
    refresh: bool = False
    reuse_cache: bool = False
