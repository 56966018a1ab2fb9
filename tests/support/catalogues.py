"""Synthetic catalogues in Tenstorrent's format, and the manifests of their entries."""

import json
from pathlib import Path

from support import factories
from ttmodel.launch.host_info import DeviceNode, HostInfo
from ttmodel.runtimes.catalogue import choose_entry, parse_catalogue

MODEL = "lab/Tiny"


def make_entry(implementation="plain", *, default=True, release="0.18.0", arguments=None, **fields):
    limits = {"max_model_len": "8192", "max_num_seqs": "16"}
    return {
        implementation: {
            "impl": {"impl_name": implementation},
            "version": release,
            "docker_image": f"registry.example/vllm:{release}",
            "metadata": {"tool_call_parser_name": "hermes", "reasoning_parser_name": "deep_1"},
            "device_model_spec": {"default_impl": default, "vllm_args": limits | (arguments or {})},
            **fields,
        }
    }


def make_host_info(card, nodes):
    arch = "blackhole" if card.startswith("p") or "blackhole" in card else "wormhole_b0"
    chips = 2 if card == "n300" else 1
    return HostInfo(nodes=tuple(DeviceNode(number, arch, Path("/dev/null"), card, chips) for number in range(nodes)))


def choose_catalogue_entry(devices, host, requested_model=MODEL, engine="vLLM"):
    """`devices` maps each of the catalogue's device keys to its entries."""
    document = {
        "schema_version": "0.1.0",
        "model_specs": {MODEL: {key: {engine: entries} for key, entries in devices.items()}},
    }
    return choose_entry(parse_catalogue(json.dumps(document).encode(), "specs.json"), requested_model, host)


def apply_template(template, document=None):
    """Return a manifest document with the runtime of `template`."""
    document = document or factories.make_document()
    document["arch"], document["extensions"] = template.arch, dict(template.extensions)
    document["container"] |= template.container
    return document
