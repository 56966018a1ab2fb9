"""The version of `extensions` that a manifest must declare, so that an older tt-model does not serve it wrongly."""

from collections.abc import Mapping
from typing import Any

from ttmodel.manifest.kinds import DEFAULT_KIND, KINDS
from ttmodel.manifest.kinds.commands import WEIGHTS_PLACEHOLDER

LATEST_EXTENSIONS_VERSION = 2


def get_required_version(document: Mapping[str, Any]) -> int:
    """Return the lowest version of `extensions` that supports the manifest `document`.

    Examples do not raise the version, because they do not affect the server.
    """
    return 2 if list_version_2_features(document) else 1


def list_version_2_features(document: Mapping[str, Any]) -> list[str]:
    """Return the names of the features in the manifest `document` that version 1 does not support."""
    extensions = document.get("extensions") or {}
    usage_by_feature = {
        "extensions.port": extensions.get("port") is not None,
        "extensions.health": extensions.get("health") is not None,
        WEIGHTS_PLACEHOLDER: uses_weights_placeholder(document),
        "except": any("except" in guard for guard in extensions.get("guards") or ()),
    }
    return [name for name, is_used in usage_by_feature.items() if is_used]


def uses_weights_placeholder(document: Mapping[str, Any]) -> bool:
    """Return whether the manifest `document` has a custom server with `{weights}` in its command or arguments."""
    container = document.get("container") or {}
    runtime = container.get("runtime") or {}
    arguments = list(runtime.get("command") or ())
    for settings in (container.get("serve") or {}, *(container.get("serve_profiles") or ())):
        arguments.append(str(settings.get("args")))
    kind = KINDS[container.get("kind", DEFAULT_KIND)]
    return kind.is_custom and any(WEIGHTS_PLACEHOLDER in argument for argument in arguments)
