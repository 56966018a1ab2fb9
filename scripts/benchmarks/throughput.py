"""Downloads weights from a server that is not the bottleneck, against the same work by curl, tee and openssl."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager

from support.manifests import make_weights_entry
from support.processes import wait_until

from benchmarks.measure import MB, PROGRAM, create_cli, make_ratio_row, measure_command, run_interleaved

SHARD_COUNT = 16
SHARD_SIZE = 250 * MB
NGINX_CONFIG = """
daemon off; master_process off; pid {directory}/nginx.pid; error_log {directory}/nginx.log;
events {{}}
http {{
    access_log off; sendfile on;
    client_body_temp_path {directory}; proxy_temp_path {directory}; fastcgi_temp_path {directory};
    uwsgi_temp_path {directory}; scgi_temp_path {directory};
    server {{ listen 127.0.0.1:{port}; root {directory}; }}
}}
"""
BASELINE_SCRIPT = """
printf '%s\\n' "$@" | xargs -P 4 -I @ sh -c "curl -sf $0/cdn/@ | tee out/@ | openssl dgst -sha256" && sync
"""


def measure_throughput(rounds):
    with create_cli() as cli, _serve_weights_from_nginx(cli) as shard_names:

        def measure_pull():
            cli.run("pull", cli.id)
            seconds = measure_command(cli, PROGRAM, "pull", cli.id, "--with-weights").seconds
            shutil.rmtree(cli.home / ".cache/huggingface")
            return seconds

        def measure_baseline():
            output_directory = cli.cwd / "out"
            output_directory.mkdir()
            seconds = measure_command(cli, "sh", "-c", BASELINE_SCRIPT, cli.hub.cdn_url, *shard_names).seconds
            assert [(output_directory / name).stat().st_size for name in shard_names] == [SHARD_SIZE] * SHARD_COUNT
            shutil.rmtree(output_directory)
            return seconds

        pairs = run_interleaved(rounds, measure_pull, measure_baseline)
        yield make_ratio_row("4 GB in 16 shards from nginx", pairs, 1.1)


@contextmanager
def _serve_weights_from_nginx(cli):
    """Publish a package whose downloads the loopback Hub redirects to nginx, and yield the shards' names in nginx."""
    weights_repo = cli.hub.ensure_repo("lab/shards")
    directory = cli.directory / "nginx"
    (directory / "cdn").mkdir(parents=True)
    for index in range(SHARD_COUNT):
        shard_path = directory / f"model-{index:05}.safetensors"
        shard_path.write_bytes(os.urandom(SHARD_SIZE))
        commit = weights_repo.commit({shard_path.name: shard_path})
    package = cli.publish(edit=lambda manifest: manifest.update(weights=make_weights_entry(weights_repo.id, commit)))
    shard_blobs = list(weights_repo.list_files().values())
    path_by_sha256 = {blob.sha256: blob.file for blob in (*shard_blobs, *package.repo.list_files().values())}
    for sha256, path in path_by_sha256.items():
        (directory / "cdn" / sha256).symlink_to(path)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    (directory / "nginx.conf").write_text(NGINX_CONFIG.format(directory=directory, port=port))
    with subprocess.Popen(["nginx", "-e", directory / "nginx.log", "-c", directory / "nginx.conf"]) as nginx:
        try:
            wait_until((directory / "nginx.pid").exists)
            cli.hub.cdn_url = f"http://127.0.0.1:{port}"
            yield [blob.sha256 for blob in shard_blobs]
        finally:
            nginx.kill()
