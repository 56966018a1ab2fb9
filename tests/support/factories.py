"""Manifests and launches as plain values, for tests that need no Hub and no engine."""

import json
from types import SimpleNamespace

from hypothesis import strategies as st

from support import manifests
from ttmodel.export.formats.pod_plan import PodContents
from ttmodel.launch.overrides import Overrides
from ttmodel.launch.workload import make_workload
from ttmodel.manifest.pins import PinnedWeights
from ttmodel.manifest.reader import parse_manifest

COMMIT = "a" * 40
IMAGE = SimpleNamespace(tag="tt-model/tiny:111111111111", digest="sha256:" + "1" * 64)
SPECIAL_CHARACTER_TEXT = (
    "a 'b' \"c\" $HOME ${HOME} $(HOME) $$ $ü %h 100% \\n; #d\n[Service]\ne: f\t\x1b\x85\u2028\uffff🦙\\"
)
SPECIAL_CHARACTER_TEXTS = st.lists(
    st.sampled_from([*"$()%{}\\'\" \n\r\t;#:-ayü\x1b\x85\u2028\ufeff🦙", "HOME", "1e3", "null"]), max_size=8
).map("".join)


def make_document(kind="vllm-plugin", **serve):
    """Return a well-formed manifest, with `serve` merged into its `serve` block."""
    manifest_document = manifests.make_manifest_document(
        "acme/tiny", IMAGE, manifests.make_weights_entry("lab/Tiny", COMMIT), kind=kind
    )
    manifest_document["container"]["serve"] |= serve
    return manifest_document


def parse_document(manifest_document):
    return parse_manifest(json.dumps(manifest_document).encode(), "The manifest")


def build_workload(manifest_document, profile=None, **overrides):
    manifest = parse_document(manifest_document)
    pins = [PinnedWeights(ref.repo_id, ref.repo_type, ref.revision) for ref in manifest.all_weights]
    return make_workload("acme/tiny", manifest, manifest.get_profile(profile), pins, Overrides(**overrides))


def make_pod_contents(manifest, **changes):
    """Return the pod contents for `manifest`, without file lists for its weights."""
    weights = tuple((ref, PinnedWeights(ref.repo_id, ref.repo_type, COMMIT)) for ref in manifest.all_weights)
    image = f"registry.example/acme/tiny@{IMAGE.digest}"
    defaults = {
        "image": image,
        "weights": weights,
        "cache": "caches/key",
        "cache_directories": {"/cache": "caches/key/cache"},
    }
    return PodContents(**defaults | changes)
