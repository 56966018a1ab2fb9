"""Xet uploads that fail, with the real hf_xet."""

import pytest
from support.distribution import read_hub_files
from support.hub import UNLIMITED, Stall, Status
from support.manifests import MANIFEST
from support.pulls import MB, generate_random_bytes

WRITE_TOKEN_ROUTE = "/api/models/*/xet-write-token*"


@pytest.fixture
def staged_directory(cli):
    cli.env |= {
        "HF_TOKEN": cli.hub.create_token(),
        "HF_XET_DATA_DEFAULT_CAS_ENDPOINT": cli.hub.url,
        "HF_XET_TELEMETRY_ENABLED": "0",
        "HF_XET_CLIENT_READ_TIMEOUT": "1s",
        "HF_XET_CLIENT_RETRY_MAX_ATTEMPTS": "0",
    }
    return cli.stage(layers=[{"/large": generate_random_bytes(2 * MB)}]).directory


@pytest.mark.smoke
def test_a_timeout_falls_back_to_lfs(cli, staged_directory):
    cli.hub.inject_fault(WRITE_TOKEN_ROUTE, Stall(), times=UNLIMITED)
    assert "Xet timed out, so the upload falls back to LFS" in cli.run("push", staged_directory).err
    assert MANIFEST in read_hub_files(cli)


def test_rejected_token_falls_back_to_lfs(cli, staged_directory):
    cli.hub.inject_fault(WRITE_TOKEN_ROUTE, Status(401), times=UNLIMITED)
    assert "the Xet token was rejected, so the upload falls back to LFS" in cli.run("push", staged_directory).err
    assert MANIFEST in read_hub_files(cli)


def test_a_timeout_is_retried_in_a_xet_v2_repo(cli, staged_directory):
    cli.hub.repo_defaults = {"storage_version": 2}
    cli.hub.inject_fault(WRITE_TOKEN_ROUTE, Stall())
    assert "Xet timed out; retry 1" in cli.run("push", staged_directory).err
    assert MANIFEST in read_hub_files(cli)


def test_an_expired_token_is_renewed_in_a_xet_v2_repo(cli, staged_directory):
    cli.hub.repo_defaults = {"storage_version": 2}
    cli.hub.inject_fault(WRITE_TOKEN_ROUTE, Status(401))
    assert "the Xet token was rejected; retry 1" in cli.run("push", staged_directory).err
    assert MANIFEST in read_hub_files(cli)


def test_persistently_rejected_token_is_reported_as_the_cause(cli, staged_directory):
    cli.hub.repo_defaults = {"storage_version": 2}
    cli.hub.inject_fault(WRITE_TOKEN_ROUTE, Status(403), times=UNLIMITED)
    assert "tt-model login" in cli.run_expecting_failure("push", staged_directory).err


def test_xet_v2_repo_is_rejected_if_xet_is_disabled(cli, staged_directory):
    cli.hub.repo_defaults = {"storage_version": 2}
    assert (
        "Unset HF_HUB_DISABLE_XET"
        in cli.run_expecting_failure("push", staged_directory, env={"HF_HUB_DISABLE_XET": 1}).err
    )
    assert MANIFEST not in read_hub_files(cli)
