# yaml-language-server: $schema=../../schemas/recipe.schema.json
# gpt-oss-20b with fused decode, on Tenstorrent P150s. README.md names each value's source, and what is missing.
schema: "5.1"
repo: tt-model/gpt-oss-20b-blackhole-fast
name: gpt-oss-20b-blackhole-fast
kind: vllm-plugin
arch: blackhole

weights:
  repo: openai/gpt-oss-20b
  revision: 6cee5e81ee83917806bbde320786a8fb61efebee
  ignore_patterns: ["original/*", "metal/*"]  # Two more copies of the weights, in other formats.

# You supply the checkouts `tt-metal`, `vllm` and `vllm-tt-plugin`, and run `package` in this folder.
source:
  tt_metal: tt-metal
  code:
    - models/autoports/openai_gpt_oss_20b
    - models/common
    - models/demos/deepseek_v3
    - models/demos/deepseek_v3_d_p
    - models/demos/gpt_oss
    - models/tt_transformers
  extra_code:
    - {root: ../gpt-oss-20b, paths: [vllm_models]}
  ubuntu: "22.04"
  python: "3.10"

runtime:
  vllm: {path: vllm}
  plugin: {path: vllm-tt-plugin}
  extra_models_dir: vllm_models

serve:
  max_model_len: 131072
  max_num_seqs: 32
  block_size: 64
  capabilities: {tool_parser: openai}
  additional_config:
    tt: {sample_on_device_mode: all, trace_region_size: 750000000}
  # A profile's `args` replace these, so each profile repeats them through the anchor.
  args: &shared
    - --async-scheduling
    - --disable-log-stats
    - --enable-chunked-prefill
    - --enable-prefix-caching
    - --structured-outputs-config
    - '{"reasoning_parser":"openai_gptoss","enable_in_reasoning":false}'
  env:
    GPT_OSS_20B_EXPERT_GEOMETRY: optimized
    GPT_OSS_20B_FOLD_SWIGLU_CLAMPS: "1"
    GPT_OSS_20B_PREFILL_WIDE_GRID: "1"
    TIKTOKEN_RS_CACHE_DIR: /data/tiktoken-rs-cache
    # With 0, the answer's share of `max_tokens` is chosen automatically. -1 reserves nothing.
    VLLM_HARMONY_FINAL_RESERVE_TOKENS: "0"

default_profile: p150x4-throughput
serve_profiles:
  - name: p150
    description: Chat and agents on one chip.
    hardware: p150
    mesh_device: P150
    additional_config: {tt: {chunked_prefill_decode_steps: 8}}
    args: &interactive [*shared, [--max-num-batched-tokens, "8192"]]
  - name: p150-throughput
    description: Batch work on one chip.
    hardware: p150
    mesh_device: P150
    additional_config: {tt: {chunked_prefill_decode_steps: 0}}
    args: &throughput [*shared, [--max-num-batched-tokens, "32768"]]
  - name: p150x2
    description: Chat and agents on the two chips of one P300C.
    hardware: p150x2
    mesh_device: P150x2
    additional_config: {tt: {chunked_prefill_decode_steps: 8, fabric_config: FABRIC_1D}}
    args: *interactive
    env: {GPT_OSS_20B_KV_POOL_BLOCKS: "8256"}
  - name: p150x2-throughput
    description: Batch work on the two chips of one P300C.
    hardware: p150x2
    mesh_device: P150x2
    additional_config: {tt: {chunked_prefill_decode_steps: 0, fabric_config: FABRIC_1D}}
    args: *throughput
    env: {GPT_OSS_20B_KV_POOL_BLOCKS: "8256"}
  - name: p150x4
    description: Chat and agents on four chips.
    hardware: p150x4
    mesh_device: P150x4
    additional_config: {tt: {chunked_prefill_decode_steps: 8, fabric_config: FABRIC_1D_RING}}
    args: *interactive
    env: {GPT_OSS_20B_KV_POOL_BLOCKS: "16512"}
  - name: p150x4-throughput
    description: Batch work on four chips.
    hardware: p150x4
    mesh_device: P150x4
    additional_config: {tt: {chunked_prefill_decode_steps: 0, fabric_config: FABRIC_1D_RING}}
    args: *throughput
    env: {GPT_OSS_20B_KV_POOL_BLOCKS: "16512"}

extensions:
  build:
    # tt-model-manager mounts no side files. There the server downloads the vocabulary, and needs a folder for it.
    - mkdir -p /data/tiktoken-rs-cache && chmod 1777 /data/tiktoken-rs-cache
  side_files:
    # The vocabulary. openai_harmony looks in its cache for the SHA-1 of the URL, and downloads it if it is not there.
    - path: /data/tiktoken-rs-cache/fb374d419588a4632f3f557e76b4b70aebbca790
      url: https://openaipublic.blob.core.windows.net/encodings/o200k_base.tiktoken
      sha256: 446a9538cb6c348e3516120d7c08b09f57c36495e2acfffe59a5bf8b0cfb1a2d

verify:
  - from models.autoports.openai_gpt_oss_20b.tt.generator_vllm import TTGptOssForCausalLM
  - import models.autoports.openai_gpt_oss_20b.tt.fused_b1

card:
  description: >-
    OpenAI's 21B mixture-of-experts reasoning model, with Jerry Wang's fused decode for Blackhole on top of
    Adam Housman's port.
  prerequisites: |
    - For the `p150x2` profiles, devices 0 and 1 on the same P300C board
    - For the `p150x4` profiles, devices 0 to 3 on two P300C boards, joined in a ring
  usage: |
    This package differs from gpt-oss-20b in the model's code (`tt/fused_b1`), and in no setting: the six profiles
    have the same flags and variables in both. No profile here turns the fused decode on or off, so that code
    decides when it runs. The original package reports this:

    | Profiles | Fused decode |
    |---|---|
    | `p150`, `p150x2` | While exactly one request is decoding |
    | `p150x4`, `p150x4-throughput` | While one to four requests are decoding |
    | `p150-throughput`, `p150x2-throughput` | Never |

    The plain profiles read a prompt 8,192 tokens at a time, and the `-throughput` profiles 32,768.

    The reasoning arrives in `message.reasoning`, and counts towards `max_tokens`. From a `max_tokens` of 256, an
    eighth of it (128 to 1,024 tokens) is kept for the answer. `--env VLLM_HARMONY_FINAL_RESERVE_TOKENS=-1` turns
    that off. `reasoning_effort` can be `low`, `medium` or `high`.
  performance: |
    These figures were measured on
    [jashansinghTT/gpt-oss-20b-blackhole-fast](https://huggingface.co/jashansinghTT/gpt-oss-20b-blackhole-fast), on one
    QuietBox 2, and not on this build. That card also has the speeds for a single user, and task scores.

    With several users on one or two chips, the `-throughput` profile is the faster one. For prompts of 128 tokens:

    | Chips | Users | Measure | Plain profile | `-throughput` profile |
    |--:|--:|---|--:|--:|
    | 1 | 32 | Tokens/s per user | 15.2 | 15.9 |
    | 2 | 8 | Tokens/s in all | 286 | 296 |

    The KV cache holds 2.03 requests of 131,072 tokens on one chip, 4.03 on two and 8.06 on four.
  limitations: |
    The original's card does not say how its profiles choose the fused decode, so this build may choose otherwise.
    That card reports these limits, which include those of gpt-oss-20b:

    - A request with penalties, log-probabilities, a logit bias, a grammar or a `top_k` above 32 gets no fused decode.
    - The fused decode keeps extra weights on each chip: about 1.3 GB with one chip, 11.9 GB with two and 5.9 GB
      with four.
    - One request that is sampled on the host slows its whole batch. That happens with `min_p`, `logit_bias`,
      `bad_words`, `allowed_token_ids` or `min_tokens`, and at a temperature above 0 unless `top_k` is at most 32.
    - Reasoning can use up `max_tokens` and leave no answer, if it is below 256 or the request has `n` above 1,
      `logprobs`, `ignore_eos` or a required tool call.
    - A tool call's JSON is sometimes malformed, so an agent should retry. OpenAI's Python and browser tools are
      not included.
    - Four separate P150 boards were not tested, and there is no profile for eight chips.
  license: {id: apache-2.0}
