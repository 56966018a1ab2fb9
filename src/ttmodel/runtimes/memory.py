"""Whether a model's weights fit the memory of a host or of its devices."""

from ttmodel.launch.host_info import HostInfo
from ttmodel.manifest.model import Manifest
from ttmodel.manifest.profiles import Profile
from ttmodel.utils.formatting import format_count, format_size


def get_memory_warning(manifest: Manifest, profile: Profile, weights_bytes: int, host_info: HostInfo) -> str | None:
    """Return a warning if `weights_bytes` exceeds the memory that `profile` has on the host, or None."""
    memory = host_info.get_memory_bytes(manifest.arch, profile.chips)
    if memory is None or weights_bytes <= memory:
        return None
    cause = f"The weights take {format_size(weights_bytes)}, but"
    advice = "A smaller model or quantisation may fit"
    if not profile.chips:
        return f"{cause} this host has {format_size(memory)} of memory (RAM). {advice}"
    for candidate in sorted(manifest.profiles, key=lambda other: other.chips):
        candidate_memory = host_info.get_memory_bytes(manifest.arch, candidate.chips) or 0
        if candidate_memory >= weights_bytes:
            advice = f"`--profile {candidate.name}` has enough"
            break
    chips = format_count(profile.chips, "chip")
    return f"{cause} profile `{profile.name}` has {format_size(memory)} of memory on {chips}. {advice}"
