"""A web page in the user's browser must not be able to use a server that has no API key."""

import pytest
from support.factories import build_workload, make_document


@pytest.mark.parametrize("kind", ["vllm", "vllm-plugin", "vllm-fork"])
def test_vllm_allows_no_origin(kind):
    assert "--allowed-origins []" in " ".join(build_workload(make_document(kind)).get_server_command(9)).replace(
        "'", ""
    )


def test_vllm_with_a_key_keeps_its_default():
    assert "--allowed-origins" not in build_workload(
        make_document("vllm"), secrets={"VLLM_API_KEY": "key"}
    ).get_server_command(9)


def test_the_origins_of_the_user_come_last():
    command = build_workload(make_document("vllm"), args=("--allowed-origins", '["*"]')).get_server_command(9)
    assert command[-2:] == ("--allowed-origins", '["*"]')


@pytest.mark.parametrize(
    ("kind", "runtime"),
    [("llama-cpp", {"model": "/m.gguf"}), ("http-server", {"command": ["/app/llama-server", "--port", "{port}"]})],
)
def test_llama_cpp_allows_only_the_localhost_origin(kind, runtime):
    manifest = make_document(kind)
    manifest["container"]["runtime"] = runtime
    assert build_workload(manifest).env["LLAMA_ARG_CORS_ORIGINS"] == "localhost"
    assert build_workload(manifest, env={"LLAMA_ARG_CORS_ORIGINS": "*"}).env["LLAMA_ARG_CORS_ORIGINS"] == "*"
