"""Compare each recipe in packages/ with the launch that the sources in its README describe."""

import functools
import hashlib
import json
import posixpath
import shlex

import pytest

from ttmodel.builder.recipe.reader import parse_recipe
from ttmodel.errors import Error
from ttmodel.launch.model_files import get_snapshot_directory
from ttmodel.launch.overrides import Overrides, check_guards, iter_flags
from ttmodel.launch.workload import CACHE_MOUNT_POINTS, make_workload
from ttmodel.manifest.model import is_commit
from ttmodel.manifest.pins import PinnedWeights
from ttmodel.utils import resources

PACKAGES = resources.get_resource_directory("packages")
GPT_OSS = (
    "gpt-oss-120b-gaudi2x4",
    "gpt-oss-120b-p150x4",
    "gpt-oss-20b",
    "gpt-oss-20b-blackhole-fast",
    "gpt-oss-puzzle-88b",
)
GPT_OSS_120B = "openai/gpt-oss-120b --revision b5c939de8f754692c1647ca79fbf85e8c1e70f8a"
TOOLS = "--enable-auto-tool-choice --tool-call-parser openai"
TENSTORRENT = f"""{TOOLS} --max-model-len 131072 --max-num-seqs 32 --block-size 64 --async-scheduling
    --disable-log-stats
    --structured-outputs-config '{{"reasoning_parser":"openai_gptoss","enable_in_reasoning":false}}'"""
ON_DEVICE = {"sample_on_device_mode": "all", "trace_region_size": 750_000_000}


@functools.cache
def load_recipe(name):
    return parse_recipe((PACKAGES / name / "tt-model.yaml").read_bytes(), name)


def build_checked_workload(name, profile, command, tt_config=None):
    """Return the workload, asserting that it runs `vllm serve` with the model and flags of `command`, in any order."""
    manifest = load_recipe(name).manifest
    pins = [PinnedWeights(ref.repo_id, ref.repo_type, ref.revision) for ref in manifest.all_weights]
    workload = make_workload(name, manifest, manifest.get_profile(profile), pins, Overrides())
    actual_command = workload.get_server_command(8000)
    (model, *expected_arguments) = shlex.split(command)
    actual_flags = dict(iter_flags(actual_command))
    assert actual_command[:3] == ("vllm", "serve", model)
    assert json.loads(actual_flags.pop("--additional-config", "{}")).get("tt") == tt_config
    assert actual_flags == dict(
        iter_flags([*expected_arguments, "--shutdown-timeout", "100", "--allowed-origins", "[]", "--port", "8000"])
    )
    return workload


def test_every_package_is_tested_here():
    tested = {*GPT_OSS, "minilm-embeddings-cpu", *resources.STARTERS}
    assert {path.parent.name for path in PACKAGES.glob("*/tt-model.yaml")} == tested


def test_embeddings_example_pins_weights_and_uses_the_starter_base_image():
    assert is_commit(load_recipe("minilm-embeddings-cpu").manifest.weights.revision)
    dockerfile = (PACKAGES / "minilm-embeddings-cpu/Dockerfile").read_text()
    assert dockerfile.startswith(f"FROM {load_recipe(resources.DEFAULT_STARTER).base_image}\n")


@pytest.mark.parametrize("name", GPT_OSS)
def test_every_profile_has_the_vocabulary_in_the_harmony_cache(name):
    (vocabulary,) = load_recipe(name).side_files
    cache_key = hashlib.sha1(vocabulary.url.encode()).hexdigest()
    assert vocabulary.sha256 == "446a9538cb6c348e3516120d7c08b09f57c36495e2acfffe59a5bf8b0cfb1a2d"
    assert {
        f"{profile.env['TIKTOKEN_RS_CACHE_DIR']}/{cache_key}" for profile in load_recipe(name).manifest.profiles
    } == {vocabulary.path}


def test_fast_variant_has_the_same_profiles():
    base, fast = (load_recipe(name).manifest for name in ("gpt-oss-20b", "gpt-oss-20b-blackhole-fast"))
    assert base.profiles == fast.profiles


def test_starters_share_their_weights_and_base_image():
    starters = [load_recipe(name) for name in resources.STARTERS]
    assert len({(starter.manifest.weights.repo_id, starter.manifest.weights.revision) for starter in starters}) == 1
    assert len({starter.base_image for starter in starters}) == 1


def test_llama_starter_loads_the_file_converted_from_its_pinned_weights():
    name = "smollm2-135m-llama"
    manifest = load_recipe(name).manifest
    pin = PinnedWeights(manifest.weights.repo_id, manifest.weights.repo_type, manifest.weights.revision)
    workload = make_workload(name, manifest, manifest.get_profile(None), [pin], Overrides())
    command = workload.get_server_command(8000)
    assert command[command.index("-m") + 1] == workload.env["GGUF_FILE"]
    assert posixpath.dirname(workload.env["GGUF_FILE"]) in CACHE_MOUNT_POINTS.values()
    assert workload.env["TT_MODEL_WEIGHTS_DIR"] == get_snapshot_directory(pin)


def test_120b_on_four_p150s():
    name = "gpt-oss-120b-p150x4"
    tt_config = ON_DEVICE | {"fabric_config": "FABRIC_1D_RING"}
    workload = build_checked_workload(name, None, f"{GPT_OSS_120B} {TENSTORRENT}", tt_config)
    assert (workload.profile.chips, workload.env["MESH_DEVICE"]) == (4, "P150x4")
    snapshot = f"/hf/hub/models--openai--gpt-oss-120b/snapshots/{workload.manifest.weights.revision}"
    assert workload.env["GPT_OSS_120B_SNAPSHOT"] == snapshot
    assert load_recipe(name).tt_metal.ref == "47df3bd6d2620a7fd6a29fe44ef75fd7c45d165f"
    assert load_recipe(name).plugin.git.ref == "176a8c5865d9abe82d2d8a04a25b5920e78f3fcb"


@pytest.mark.parametrize("name", ["gpt-oss-20b", "gpt-oss-20b-blackhole-fast"])
@pytest.mark.parametrize(("suffix", "batched_tokens", "decode_steps"), [("", 8192, 8), ("-throughput", 32768, 0)])
@pytest.mark.parametrize(
    ("mesh", "chips", "fabric", "context_count"),
    [("P150", 1, None, None), ("P150x2", 2, "FABRIC_1D", 4.03), ("P150x4", 4, "FABRIC_1D_RING", 8.06)],
)
def test_20b_in_six_profiles(name, suffix, batched_tokens, decode_steps, mesh, chips, fabric, context_count):
    command = f"""openai/gpt-oss-20b --revision 6cee5e81ee83917806bbde320786a8fb61efebee {TENSTORRENT}
        --enable-prefix-caching --enable-chunked-prefill --max-num-batched-tokens {batched_tokens}"""
    tt_config = (
        ON_DEVICE | {"chunked_prefill_decode_steps": decode_steps} | ({"fabric_config": fabric} if fabric else {})
    )
    workload = build_checked_workload(name, mesh.lower() + suffix, command, tt_config)
    assert (workload.profile.chips, workload.env["MESH_DEVICE"], len(workload.manifest.profiles)) == (chips, mesh, 6)
    blocks = workload.env.get("GPT_OSS_20B_KV_POOL_BLOCKS")
    assert (blocks and round(int(blocks) * 64 / 131072, 2)) == context_count


def test_120b_on_four_gaudis():
    name = "gpt-oss-120b-gaudi2x4"
    command = f"""{GPT_OSS_120B} --tensor-parallel-size 4 --enable-expert-parallel --max-model-len 131072
        --max-num-seqs 16 --gpu-memory-utilization 0.9 --block-size 128 --max-num-batched-tokens 2048
        --enable-chunked-prefill --enable-prompt-tokens-details {TOOLS} --reasoning-parser openai_gptoss
        --trust-remote-code"""
    exports = """PT_HPU_LAZY_MODE=1 PT_HPU_ENABLE_LAZY_COLLECTIVES=true HPU_MXFP4_NATIVE=1 HPU_FUSED_MOE=1
        PT_HPU_QKV_SLICE_SEQ_LEN_THLD=128 TIKTOKEN_RS_CACHE_DIR=/data/tiktoken-rs-cache VLLM_SKIP_WARMUP=true
        VLLM_EXPONENTIAL_BUCKETING=True VLLM_PROMPT_BS_BUCKET_MIN=1 VLLM_PROMPT_BS_BUCKET_STEP=1
        VLLM_PROMPT_BS_BUCKET_MAX=16 VLLM_DECODE_BS_BUCKET_MIN=1 VLLM_DECODE_BS_BUCKET_STEP=1
        VLLM_DECODE_BS_BUCKET_MAX=16 VLLM_ENGINE_ITERATION_TIMEOUT_S=7200 VLLM_RPC_TIMEOUT=7200000
        VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS=1800"""
    workload = build_checked_workload(name, None, command)
    assert (workload.manifest.arch, workload.profile.chips) == ("gaudi2", 4)
    assert workload.profile.env == dict(assignment.split("=") for assignment in exports.split())
    assert "fixes/apply_all.py --profile v0.26.0 gptoss-harmony-parse-recovery\n" in load_recipe(name).steps[0]


@pytest.mark.parametrize(
    "overrides",
    [
        Overrides(args=("--reasoning_parser", "")),
        Overrides(args=("--reasoning-parser=qwen3",)),
        Overrides(env={"HPU_MXFP4_NATIVE": "0"}),
        Overrides(env={"TIKTOKEN_RS_CACHE_DIR": "/tmp/vocabulary"}),
    ],
)
def test_the_gaudi_cookbooks_warnings_are_guards(overrides):
    guards = load_recipe("gpt-oss-120b-gaudi2x4").manifest.extensions.guards
    recommended = {"HPU_MXFP4_NATIVE": "1", "TIKTOKEN_RS_CACHE_DIR": "/data/tiktoken-rs-cache"}
    check_guards(
        guards, Overrides(args=("--max-num-seqs", "32", "--reasoning-parser", "openai_gptoss"), env=recommended)
    )
    with pytest.raises(Error, match="advises against"):
        check_guards(guards, overrides)


def test_puzzle_on_one_gpu():
    command = f"""nvidia/gpt-oss-puzzle-88B --revision 9c0e0746a0d2218b28cc7b2cb3ce4e1a2f50fdb2
        --served-model-name gpt-oss-puzzle-88b --trust-remote-code --tensor-parallel-size 1 --moe-backend marlin
        --kv-cache-dtype fp8 {TOOLS} --enable-prefix-caching --max-num-batched-tokens 8192 --stream-interval 20
        --override-generation-config '{{"eos_token_id":[200002,199999,200012]}}' --gpu-memory-utilization 0.95
        --max-num-seqs 8 --max-cudagraph-capture-size 8 --max-model-len 131072"""
    workload = build_checked_workload("gpt-oss-puzzle-88b", None, command)
    assert (workload.manifest.arch, workload.profile.chips) == ("cuda", 1)
    assert workload.env["VLLM_USE_V2_MODEL_RUNNER"] == "0"
    assert "CUDA_VISIBLE_DEVICES" not in workload.env
