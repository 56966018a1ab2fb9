"""The baseline of a pull, which runs each step sequentially: baseline_pull.py ORG/NAME"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

with tempfile.TemporaryDirectory() as directory:
    snapshot_download(sys.argv[1], local_dir=directory)
    subprocess.run(["bash", "-o", "pipefail", "-c", "tar -C image -c . | docker load"], cwd=directory, check=True)
    weights = json.loads(Path(directory, "tt_kernel_manifest.json").read_text())["weights"]
snapshot_download(weights["repo_id"], revision=weights["revision"])
