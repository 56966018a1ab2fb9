import shlex

import pytest
from support.factories import COMMIT, build_workload, make_document
from support.manifests import make_weights_entry

ALL_SETTINGS = {
    "capabilities": {"tool_parser": "hermes", "reasoning_parser": "qwen3"},
    "additional_config": {"tt": {"trace": 7}},
    "args": ["--async", ["--config", '{"a": "b c"}'], ["--seed", 7]],
}
ARGS = '--async --config \'{"a": "b c"}\' --seed 7'
DEFAULT_ARGS = "--shutdown-timeout 100 --allowed-origins []"
VLLM = f"vllm serve lab/Tiny --revision {COMMIT}"
TOOLS = "--enable-auto-tool-choice --tool-call-parser hermes"
LIMITS = "--max-model-len 4096 --max-num-seqs 32 --block-size 64"
CONFIG = """--additional-config '{"tt": {"trace": 7}}'"""


@pytest.mark.parametrize(
    ("kind", "command"),
    [
        (
            "vllm-plugin",
            f"{VLLM} {LIMITS} {CONFIG} {TOOLS} --reasoning_parser qwen3 {DEFAULT_ARGS} {ARGS} --port 9 -x",
        ),
        (
            "vllm",
            f"{VLLM} {LIMITS} {CONFIG} {TOOLS} --reasoning-parser qwen3 {DEFAULT_ARGS} {ARGS} --port 9 -x",
        ),
        ("tt-dit-server", f"python -m uvicorn --host 0.0.0.0 --port 9 --lifespan on {ARGS} models.tiny.server:app -x"),
        ("http-server", f"http-server --host 0.0.0.0 --port=9 {ARGS} -x"),
    ],
)
def test_commands(kind, command):
    assert list(build_workload(make_document(kind, **ALL_SETTINGS), args=("-x",)).get_server_command(9)) == shlex.split(
        command
    )


def test_fork_receives_vllm_flags_as_one_quoted_argument():
    *command, vllm_arguments = build_workload(
        make_document("vllm-fork", server_timeout=60, **ALL_SETTINGS), args=("-x",)
    ).get_server_command(9)
    assert shlex.join(command) == (
        "python -m models.common.readiness_check.run_vllm_server --stages serve --model-dir models/demos/tiny "
        "--hf-model lab/Tiny --mesh-device '(1, 4)' --max-num-seqs 32 --max-model-len 4096 --block-size 64 "
        """--server-timeout 60 --port 9 --tt-config '{"trace": 7}' --additional-server-args"""
    )
    assert shlex.split(vllm_arguments) == shlex.split(
        f"--revision {COMMIT} {DEFAULT_ARGS} {ARGS} {TOOLS} --reasoning_parser qwen3 -x"
    )


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (
            "vllm-plugin",
            {"MESH_DEVICE": "P150x4", "HF_MODEL": "lab/Tiny", "HF_HUB_OFFLINE": "1", "TT_CACHE_PATH": "/tensor-cache"},
        ),
        ("vllm-fork", {"MESH_DEVICE": None, "HF_MODEL": "lab/Tiny", "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}),
        ("tt-dit-server", {"FLUX2_MESH_SHAPE": "1x4", "TT_MODEL_WEIGHTS_REVISION": COMMIT, "HF_HUB_OFFLINE": None}),
        ("http-server", {"HF_MODEL": None, "TT_MODEL_WEIGHTS_REVISION": COMMIT, "HF_HUB_OFFLINE": None}),
        ("vllm", {"VLLM_CACHE_ROOT": "/cache/vllm", "TT_METAL_CACHE": None, "HF_HOME": "/hf", "USER": "tt"}),
    ],
)
def test_environments(kind, expected):
    env = build_workload(make_document(kind)).env
    assert {name: env.get(name) for name in expected} == expected


def test_user_env_overrides_profile_env_which_overrides_kind_env():
    env = build_workload(make_document(env={"HF_MODEL": "profile", "A": "profile"}), env={"A": "user"}).env
    assert (env["HF_MODEL"], env["A"]) == ("profile", "user")


def test_offline_follows_the_kind_then_the_author_then_the_user():
    document = make_document("http-server") | {"extensions": {"offline": True}}
    assert build_workload(document).env["HF_HUB_OFFLINE"] == "1"
    assert build_workload(document, online=True).env["HF_HUB_OFFLINE"] == "0"
    assert "HF_HUB_OFFLINE" not in build_workload(make_document() | {"extensions": {"offline": False}}).env


def test_auxiliary_pins_are_passed_to_every_kind():
    auxiliary = [make_weights_entry("lab/vae", "b" * 40), make_weights_entry("lab/clip", None)]
    env = build_workload(make_document("http-server") | {"auxiliary_weights": auxiliary}).env
    assert env["TT_AUXILIARY_WEIGHTS"] == f"lab/vae@{'b' * 40},lab/clip"


def test_only_one_blackhole_chip_gets_the_p150_descriptor():
    cases = [
        (make_document(), "p150"),
        (make_document(), "p150x2"),
        (make_document() | {"arch": "wormhole_b0"}, "p150"),
    ]
    assert ["TT_MESH_GRAPH_DESC_PATH" in build_workload(*case).env for case in cases] == [True, False, False]
