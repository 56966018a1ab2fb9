"""The oras library shares no code with our registry client, and reads what `push` writes."""

from hashlib import sha256

import pytest
from oras.client import OrasClient
from oras.defaults import annotation_title, default_index_media_type
from support.manifests import MANIFEST
from support.registry import Registry


@pytest.mark.smoke
def test_oras_lists_the_tag_and_reads_every_file(cli):
    with Registry(cli.directory / "registry") as registry:
        staged = cli.stage()
        repository = f"{registry.host}/{cli.id}"
        cli.run("push", staged.directory, "--repo", f"oci://{repository}:v1")
        client = OrasClient(insecure=True)
        client.session.trust_env = False
        assert "v1" in client.get_tags(repository)

        url = f"http://{registry.host}/v2/{cli.id}/manifests/v1"
        index = client.do_request(url, headers={"Accept": default_index_media_type}).json()
        contents = {}
        for entry in index["manifests"]:
            manifest = client.get_manifest(f"{repository}@{entry['digest']}", [entry["mediaType"]])
            for layer in manifest["layers"]:
                content = client.get_blob(repository, layer["digest"]).content
                assert layer["digest"] == f"sha256:{sha256(content).hexdigest()}"
                contents[layer.get("annotations", {}).get(annotation_title)] = content
    assert contents[MANIFEST] == (staged.directory / MANIFEST).read_bytes()
