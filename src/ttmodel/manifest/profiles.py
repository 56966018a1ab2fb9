"""Serving profiles: a package's `serve` block with one profile's overrides merged over it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ttmodel.errors import ProfileNotFoundError, format_suggestions
from ttmodel.manifest.hardware import parse_hardware, parse_mesh_shape
from ttmodel.utils.formatting import format_list


@dataclass(frozen=True)
class Profile:
    """The merged settings of one serving profile."""

    name: str
    description: str | None
    hardware: str | None
    chips: int
    mesh_device: str | None
    max_model_len: int | None
    max_num_seqs: int | None
    block_size: int | None
    server_timeout: int | None
    tool_parser: str | None
    reasoning_parser: str | None
    additional_config: Mapping[str, Any]
    args: tuple[str, ...]
    env: Mapping[str, str]

    @property
    def mesh(self) -> tuple[int, int]:
        return parse_mesh_shape(self.mesh_device or "") or (1, self.chips)


def merge_settings(base: Mapping[str, Any], override: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` with `override` applied: maps are merged, and null, `[]` and `{}` keep the base value."""
    merged = dict(base)
    for key, value in override.items():
        if isinstance(value, dict) and isinstance(merged.get(key), dict):
            merged[key] = merge_settings(merged[key], value)
        elif value not in (None, [], {}):
            merged[key] = value
    return merged


def parse_profiles(container: Mapping[str, Any], arch: str) -> tuple[Profile, ...]:
    """Return the profiles of a manifest's `container` block, or of a recipe, which has the same keys."""
    base = container.get("serve") or {}
    overrides = container.get("serve_profiles") or [{"name": "default"}]
    return tuple(_parse_profile(merge_settings(base, override), arch) for override in overrides)


def find_profile(profiles: Sequence[Profile], name: str) -> Profile:
    """Return the profile called `name`, or else the only one with that hardware label. Raises `Error` otherwise."""
    for profile in profiles:
        if profile.name == name:
            return profile
    matches = [profile for profile in profiles if name.lower() == (profile.hardware or "").lower()]
    if len(matches) == 1:
        return matches[0]
    if matches:
        names = format_list(profile.name for profile in matches)
        raise ProfileNotFoundError(f"Several profiles run on {name}: {names}", "Pass one of these names to --profile.")
    profile_names = [profile.name for profile in profiles]
    hint = format_suggestions(name, [*profile_names, *(profile.hardware for profile in profiles if profile.hardware)])
    raise ProfileNotFoundError(
        f"There is no profile `{name}`", f"{hint}The profiles are: {format_list(profile_names)}."
    )


def _parse_profile(settings: Mapping[str, Any], arch: str) -> Profile:
    capabilities = settings.get("capabilities") or {}
    integer_keys = ("max_model_len", "max_num_seqs", "block_size", "server_timeout")
    return Profile(
        name=settings["name"],
        description=settings.get("description"),
        hardware=settings.get("hardware"),
        chips=0 if arch == "cpu" else _count_chips(settings),
        mesh_device=settings.get("mesh_device"),
        tool_parser=capabilities.get("tool_parser"),
        reasoning_parser=capabilities.get("reasoning_parser"),
        additional_config=settings.get("additional_config") or {},
        args=tuple(map(str, flatten_arguments(settings.get("args") or ()))),
        env=settings.get("env") or {},
        **{key: None if settings.get(key) is None else int(settings[key]) for key in integer_keys},
    )


def flatten_arguments(args: Iterable[Any]) -> list[Any]:
    """Return the arguments in a profile's `args`, in which an entry is an argument or a list of arguments."""
    arguments = []
    for entry in args:
        if isinstance(entry, list):
            arguments.extend(entry)
        else:
            arguments.append(entry)
    return arguments


def _count_chips(settings: Mapping[str, Any]) -> int:
    """Return the chip count from the hardware label, or from the mesh: some published labels cannot be parsed."""
    hardware = parse_hardware(settings.get("hardware") or "")
    if hardware:
        return hardware.chips
    rows, columns = parse_mesh_shape(settings.get("mesh_device") or "") or (1, 1)
    return rows * columns
