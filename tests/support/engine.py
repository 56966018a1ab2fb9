"""The Docker engine that tests share with the current user."""

import contextlib
import os
import shutil
import subprocess

import docker

from support.images import IDENTITY_LABEL
from support.manifests import LABEL


def get_engine_env():
    """Return the variables that select the caller's engine, also from a home that has no Docker contexts."""
    env = {key: os.environ[key] for key in ("DOCKER_TLS_VERIFY", "DOCKER_CERT_PATH") if key in os.environ}
    address = os.environ.get("DOCKER_HOST")
    if not address and shutil.which("docker"):
        command = ["docker", "context", "inspect", "--format", "{{.Endpoints.docker.Host}}"]
        address = subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
    return env | {"DOCKER_HOST": address or "unix:///var/run/docker.sock"}


def remove_test_resources(engine, name):
    """Remove the containers and images of the packages whose names start with the unique `name`.

    Images are found by tag and by identity, so untagged images are removed too.
    """
    for container in engine.api.containers(all=True):
        labels = container["Labels"] or {}
        if any(labels.get(key, "").startswith(name) for key in (LABEL, IDENTITY_LABEL)):
            with contextlib.suppress(docker.errors.NotFound):
                engine.api.remove_container(container["Id"], force=True)
    for image in engine.api.images():
        if (image["Labels"] or {}).get(IDENTITY_LABEL, "").startswith(name):
            references = [image["Id"]]
        else:
            references = [tag for tag in image["RepoTags"] or [] if f"/tt-model/{name}" in f"/{tag}"]
        for reference in references:
            with contextlib.suppress(docker.errors.NotFound):
                engine.api.remove_image(reference, force=True)
