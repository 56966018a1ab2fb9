# yaml-language-server: $schema=../../schemas/recipe.schema.json
# gpt-oss-120b on four Tenstorrent P150s. README.md names the source of each value, and the wheels to supply.
schema: "5.1"
repo: tt-model/gpt-oss-120b-p150x4
name: gpt-oss-120b-p150x4
kind: vllm-plugin
arch: blackhole

weights:
  repo: openai/gpt-oss-120b
  revision: b5c939de8f754692c1647ca79fbf85e8c1e70f8a
  ignore_patterns: ["original/*", "metal/*"]

source:
  tt_metal: {repo: "https://github.com/housTT/tt-metal", ref: 47df3bd6d2620a7fd6a29fe44ef75fd7c45d165f}
  code:
    - models/autoports/openai_gpt_oss_120b/__init__.py
    - models/autoports/openai_gpt_oss_120b/doc/datatype_sweep/selected_precision_config.json
    - models/autoports/openai_gpt_oss_120b/readiness_vllm/vllm_serving_capability.json
    - models/autoports/openai_gpt_oss_120b/tt
    - models/common
    - models/demos/deepseek_v3
    - models/demos/deepseek_v3_d_p
    - models/demos/gpt_oss
    - models/tt_transformers
  ubuntu: "22.04"
  python: "3.10"

runtime:
  vllm: {wheel: "wheels/vllm-*+g53b3c0128*.whl"}
  plugin: {repo: "https://github.com/housTT/vllm-tt-plugin", ref: 176a8c5865d9abe82d2d8a04a25b5920e78f3fcb}
  wheels:
    - wheels/pytest-9.0.3-py3-none-any.whl
    - wheels/torch-2.11.0+cpu-cp310-cp310-manylinux_2_28_x86_64.whl
    - wheels/transformers-5.12.1-py3-none-any.whl

serve:
  hardware: p150x4
  mesh_device: P150x4
  max_model_len: 131072
  max_num_seqs: 32
  block_size: 64
  capabilities: {tool_parser: openai}
  additional_config:
    tt: {sample_on_device_mode: all, trace_region_size: 750000000, fabric_config: FABRIC_1D_RING}
  args:
    - --async-scheduling
    - --disable-log-stats
    - [--structured-outputs-config, '{"reasoning_parser":"openai_gptoss","enable_in_reasoning":false}']
  env:
    GPT_OSS_120B_FULL_MODEL_TENSOR_CACHE: /cache/model/full
    # The commit in this path must be `weights.revision`.
    GPT_OSS_120B_SNAPSHOT: /hf/hub/models--openai--gpt-oss-120b/snapshots/b5c939de8f754692c1647ca79fbf85e8c1e70f8a
    GPT_OSS_120B_TENSOR_CACHE: /cache/model/decoder
    TIKTOKEN_RS_CACHE_DIR: /data/tiktoken-rs-cache
    TORCHDYNAMO_DISABLE: "1"
    TTNN_CONFIG_OVERRIDES: '{"cache_path":"/cache/ttnn/cache","model_cache_path":"/cache/ttnn/models","tmp_dir":"/cache/ttnn/tmp"}'
    TT_METAL_SHM_TRACKING_DISABLED: "1"
    VLLM_RPC_TIMEOUT: "900000"
    VLLM_SYSTEM_START_DATE: "2026-08-31"

extensions:
  # The converted weights, which `push --with-cache` leaves out unless it sends the weights too.
  tensors: [/cache/model]
  build:
    # tt-model-manager mounts no side files. There the server downloads the vocabulary, and needs a folder for it.
    - mkdir -p /data/tiktoken-rs-cache && chmod 1777 /data/tiktoken-rs-cache
  side_files:
    # The vocabulary. openai_harmony looks in its cache for the SHA-1 of the URL, and downloads it if it is not there.
    - path: /data/tiktoken-rs-cache/fb374d419588a4632f3f557e76b4b70aebbca790
      url: https://openaipublic.blob.core.windows.net/encodings/o200k_base.tiktoken
      sha256: 446a9538cb6c348e3516120d7c08b09f57c36495e2acfffe59a5bf8b0cfb1a2d

verify:
  - from models.autoports.openai_gpt_oss_120b.tt.generator_vllm import TTGptOssForCausalLM
  - import transformers; assert transformers.__version__ == "5.12.1", transformers.__version__

card:
  description: OpenAI's 117B mixture-of-experts reasoning model, with the port from housTT's fork of tt-metal.
  quickstart: The original package needs about 18 minutes for its first start, and 8 with a warm cache.
  performance: |
    These figures were measured on [tt-hous/gpt-oss-120b-p150x4](https://huggingface.co/tt-hous/gpt-oss-120b-p150x4),
    not on this build. The speeds are means, dated 2026-09-17.

    | Tokens in | Tokens out | Users | First token (ms) | Tokens/s per user | Tokens/s in all |
    |--:|--:|--:|--:|--:|--:|
    | 128 | 128 | 1 | 261 | 65.7 | 58 |
    | 128 | 128 | 32 | 1,025 | 20.0 | 556 |
    | 4,096 | 256 | 1 | 747 | 63.8 | 54 |
    | 4,096 | 256 | 32 | 23,125 | 19.8 | 228 |
    | 130,816 | 256 | 1 | 30,315 | 49.9 | 7 |

    The scores are for greedy sampling, medium reasoning effort and at most 4,096 tokens out.

    | Task | Questions | Score | Published |
    |---|---|--:|--:|
    | IFEval, strict, by prompt | All 541 | 85.4% | 78.2% (frozebench) |
    | GPQA Diamond | 7 | 100% | 80.1% (OpenAI) |
    | AIME 2025 | 15 | 86.7% | 92.5% (OpenAI) |
    | MMLU, generative | 15% of them | 84.7% | 85.9% (OpenAI) |
  reference_scores:
    - {task: ifeval, metric: prompt_level_strict_acc, value: 0.782, source: frozebench}
  limitations: |
    - The model does not fit on one or two P150s.
    - Running requests share 148,480 tokens of context, which is four requests of 32K. Others wait.
    - Prompts of more than 2,048 tokens are read one after another, and running requests pause meanwhile.
    - The first prompt of each new length takes a few seconds longer.
    - With 16 or more prompts of 130,816 tokens at once, one request in a batch gets its own prompt as its answer.
  license: {id: apache-2.0}
