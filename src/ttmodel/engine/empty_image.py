"""An image without files. The engine needs an image even for a container that is never started."""

import json
import platform
import tarfile

from ttmodel.engine.client import ContainerEngine, EngineApiError, classify_engine_error
from ttmodel.errors import suppress_and_log
from ttmodel.manifest.file import compute_digest
from ttmodel.oci.archive import create_tar_header, create_tar_padding
lazy from ttmodel.oci.layout import ARCHITECTURES

TAG = "tt-model/reservation:1"


def load_empty_image(engine: ContainerEngine) -> None:
    """Load the image under `TAG`. Every call sends the same bytes, so concurrent calls leave only one image."""
    layer = bytes(2 * tarfile.BLOCKSIZE)
    config = {
        "architecture": ARCHITECTURES.get(platform.machine(), platform.machine()),
        "os": "linux",
        "config": {},
        "rootfs": {"type": "layers", "diff_ids": [compute_digest(layer)]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [TAG], "Layers": ["layer.tar"]}]
    files = {
        "layer.tar": layer,
        "config.json": json.dumps(config).encode(),
        "manifest.json": json.dumps(manifest).encode(),
    }
    archive = b"".join(
        create_tar_header(name, len(data)) + data + create_tar_padding(len(data)) for name, data in files.items()
    )
    with engine.translate_errors("load an image"):
        for message in engine.api.load_image(archive + layer) or ():
            if "error" in message:
                raise classify_engine_error("load an image", message["error"])


def remove_if_unused(engine: ContainerEngine) -> None:
    """Remove the image unless a container uses it."""
    with suppress_and_log(EngineApiError), engine.translate_errors("remove an image"):
        engine.api.remove_image(TAG)
