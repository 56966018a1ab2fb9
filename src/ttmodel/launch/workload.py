"""Combines a manifest and a profile into a `Workload`, the part of a launch that does not depend on the host."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ttmodel.launch import vllm
from ttmodel.launch.compiler_caches import get_compiler_cache_env
from ttmodel.launch.model_files import HF_HOME, find_gguf_files, get_snapshot_directory
from ttmodel.launch.overrides import VISIBLE_DEVICES_PATTERN, Overrides, remove_trust_flag
from ttmodel.launch.readiness_probe import ReadinessProbe, get_readiness_probe
from ttmodel.manifest.kinds import API_KEY_VARIABLE, KINDS
from ttmodel.manifest.kinds.commands import PORT_PLACEHOLDER, CommandInputs
from ttmodel.manifest.model import Manifest
from ttmodel.manifest.pins import PinnedWeights
from ttmodel.manifest.profiles import Profile

WEIGHTS_ROOT = "/hf-cache"
HOME = "/home/tt"
CACHE_MOUNT_POINTS = {"cache": "/cache", "weights": "/weight-cache", "tensors": "/tensor-cache"}
TENSTORRENT_CACHES = {
    "TT_METAL_CACHE": "/cache",
    "TT_DIT_CACHE_DIR": "/weight-cache",
    "TT_CACHE_PATH": "/tensor-cache",
}
# tt-metal does not recognize a single chip of a P300 as a cluster, unless it is described as a P150.
P150_DESCRIPTOR = "tt_metal/fabric/mesh_graph_descriptors/p150_mesh_graph_descriptor.textproto"
STARTUP_TIMEOUT_SECONDS = 4 * 3600
GRACE_SECONDS = 120
"""The time that a server gets to close its devices."""


@dataclass(frozen=True)
class Workload:
    """The command, environment and readiness probe of a server."""

    package: str
    manifest: Manifest = field(repr=False)
    profile: Profile
    command_template: tuple[str, ...]
    env: Mapping[str, str]
    secrets: Mapping[str, str] = field(repr=False)
    readiness_probe: ReadinessProbe
    wrapper: tuple[str, ...] = field(default=(), repr=False)

    @property
    def has_key(self) -> bool:
        return KINDS[self.manifest.kind].key_variable in self.secrets

    def get_container_port(self, port: int) -> int:
        """Return the port that the server listens on in its container: the manifest's fixed port, or else `port`."""
        return self.manifest.extensions.port or port

    def get_server_command(self, port: int) -> tuple[str, ...]:
        """Return the server's command for `port`, without the wrapper."""
        container_port = str(self.get_container_port(port))
        return tuple(argument.replace(PORT_PLACEHOLDER, container_port) for argument in self.command_template)

    def get_container_command(self, port: int) -> tuple[str, ...]:
        """Return the wrapper followed by the server's command for `port`."""
        return (*self.wrapper, *self.get_server_command(port))


def make_workload(
    package: str,
    manifest: Manifest,
    profile: Profile,
    weights: Sequence[PinnedWeights],
    overrides: Overrides,
    image_env: Iterable[str] = (),
) -> Workload:
    """Return the workload that serves `profile` with `overrides`.

    `weights` pins `manifest.all_weights`, in that order. `image_env` has the image's variables as NAME=VALUE.
    """
    kind = KINDS[manifest.kind]
    args = remove_trust_flag(manifest, profile.args, overrides)
    args, wrapper = _build_arguments(manifest, replace(profile, args=args), overrides)
    inputs = _make_command_inputs(manifest, replace(profile, args=args), weights, overrides)
    command, kind_env = kind.build_command(inputs)
    secrets = dict(overrides.secrets)
    if kind.key_variable and API_KEY_VARIABLE in secrets:
        secrets[kind.key_variable] = secrets.pop(API_KEY_VARIABLE)
    env = {
        **_make_default_env(manifest, profile, image_env),
        "TT_AUXILIARY_WEIGHTS": _format_auxiliary_weights(manifest, weights),
        "TT_MODEL_WEIGHTS_DIR": inputs.snapshot,
        **kind_env,
        **profile.env,
    }
    if overrides.online:
        env |= {name: "0" for name in ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE") if env.get(name)}
    env |= overrides.env
    # A manifest must not get more devices through a variable that the vendor's runtime reads.
    env = {name: value for name, value in env.items() if not VISIBLE_DEVICES_PATTERN.match(name)}
    return Workload(
        package=package,
        manifest=manifest,
        profile=profile,
        command_template=tuple(command),
        env={name: value for name, value in sorted(env.items()) if value is not None and name not in secrets},
        secrets=secrets,
        readiness_probe=get_readiness_probe(manifest),
        wrapper=wrapper,
    )


def _make_command_inputs(
    manifest: Manifest, profile: Profile, weights: Sequence[PinnedWeights], overrides: Overrides
) -> CommandInputs:
    runtime = manifest.runtime
    if runtime.get("command"):
        runtime = {**runtime, "command": remove_trust_flag(manifest, runtime["command"], overrides)}
    inputs = CommandInputs(
        profile, runtime, model=None, revision=None, extra_args=overrides.args, served_name=manifest.served_name
    )
    if not manifest.weights:
        return inputs
    pin = weights[0]
    return replace(
        inputs,
        model=manifest.weights.repo_id,
        revision=pin.commit or manifest.weights.revision,
        snapshot=get_snapshot_directory(pin),
        gguf=find_gguf_files(manifest, pin),
        expands_weights_placeholder=manifest.extensions.version > 1,
    )


def _make_default_env(manifest: Manifest, profile: Profile, image_env: Iterable[str]) -> dict[str, str]:
    # The caller's uid has no passwd entry in the image, and torch needs a user name and a home directory.
    env = {"HF_HOME": HF_HOME, "HOME": HOME, "USER": "tt", "LOGNAME": "tt"}
    is_offline = manifest.extensions.offline
    if is_offline is None:
        is_offline = KINDS[manifest.kind].serves_openai
    if is_offline:
        env["HF_HUB_OFFLINE"] = "1"
    env |= get_compiler_cache_env(manifest.kind, image_env)
    if manifest.vendor == "tenstorrent":
        env |= TENSTORRENT_CACHES
    if manifest.arch == "blackhole" and profile.chips == 1:
        env["TT_MESH_GRAPH_DESC_PATH"] = f"/opt/tt-metal/{P150_DESCRIPTOR}"
    return env


def _format_auxiliary_weights(manifest: Manifest, weights: Sequence[PinnedWeights]) -> str | None:
    """Return the auxiliary weights as `REPO@REVISION,...`, or None if there are none."""
    pins = weights[1:] if manifest.weights else weights
    entries = []
    for ref, pin in zip(manifest.auxiliary_weights, pins, strict=True):
        revision = pin.commit or ref.revision
        entries.append(f"{ref.repo_id}@{revision}" if revision else ref.repo_id)
    return ",".join(entries) or None


def _build_arguments(
    manifest: Manifest, profile: Profile, overrides: Overrides
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the profile's arguments with tt-model's additions, and the wrapper."""
    kind = KINDS[manifest.kind]
    args_without_key = vllm.remove_api_key(profile.args)
    has_user_key = bool(kind.key_variable and {API_KEY_VARIABLE, kind.key_variable} & overrides.secrets.keys())
    # The author's published key would replace the user's in vLLM, and would also be valid in llama.cpp.
    args = args_without_key if has_user_key else profile.args
    if not kind.is_vllm:
        return args, ()
    has_author_key = bool(profile.env.get(API_KEY_VARIABLE)) or args_without_key != profile.args
    additions = vllm.get_command_additions(manifest.runtime, has_key=has_user_key or has_author_key)
    activation = vllm.make_activation_wrapper(manifest.prebuilt.python_env) if manifest.prebuilt else ()
    return (*additions.default_args, *args, *additions.required_args), (*activation, *additions.wrapper)


def render_passwd(uid: int, gid: int) -> str:
    """Return an /etc/passwd for a server that looks up its uid. On a rootless engine, that uid is root's."""
    users = {uid: ("tt", gid), 0: ("root", 0)}
    return "".join(f"{name}:x:{number}:{group}::{HOME}:/bin/sh\n" for number, (name, group) in sorted(users.items()))
