# yaml-language-server: $schema=../../schemas/recipe.schema.json
# gpt-oss-20b on one, two or four Tenstorrent P150s. README.md names the source of each value.
schema: "5.1"
repo: tt-model/gpt-oss-20b
name: gpt-oss-20b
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
    - {root: ., paths: [vllm_models]}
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

default_profile: p150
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

card:
  description: OpenAI's 21B mixture-of-experts reasoning model, of which 3.6B parameters are active.
  intended_use: English chat, reasoning and tool calls.
  prerequisites: "- For the `p150x2` profiles, devices 0 and 1 on the same P300C board"
  usage: |
    The plain profiles read a prompt 8,192 tokens at a time, and let running requests decode 8 steps in between.
    The `-throughput` profiles read 32,768 at a time, and running requests wait until the prompt is read.

    The reasoning arrives in `message.reasoning`, and counts towards `max_tokens`. From a `max_tokens` of 256, an
    eighth of it (128 to 1,024 tokens) is kept for the answer. `--env VLLM_HARMONY_FINAL_RESERVE_TOKENS=-1` turns
    that off. `reasoning_effort` can be `low`, `medium` or `high`.
  performance: |
    The original package, [tt-hous/gpt-oss-20b](https://huggingface.co/tt-hous/gpt-oss-20b), has speeds for 1 to 32
    users and scores for IFEval and GSM8K on its card. They come from one QuietBox 2, and cover only the three
    `-throughput` profiles. It reports this capacity, which all running requests share:

    | Chips | Tokens of context |
    |--:|--:|
    | 1 | 264,192 |
    | 2 | 526,336 |
    | 4 | 1,054,720 |

    A request that does not fit waits, which delays its first token. None of this was measured on this build.
  limitations: |
    As reported for [tt-hous/gpt-oss-20b](https://huggingface.co/tt-hous/gpt-oss-20b):

    - One request that is sampled on the host slows its whole batch. That happens with `min_p`, `logit_bias`,
      `bad_words`, `allowed_token_ids` or `min_tokens`, and at a temperature above 0 unless `top_k` is at most 32.
    - Reasoning can use up `max_tokens` and leave no answer, if it is below 256 or the request has `n` above 1,
      `logprobs`, `ignore_eos` or a required tool call.
    - A tool call's JSON is sometimes malformed, so an agent should retry. OpenAI's Python and browser tools are
      not included.
    - Four separate P150 boards were not tested, and there is no profile for eight chips.
    - The profiles `p150`, `p150x2` and `p150x4` were not benchmarked, and the answers were not compared with those
      of a BF16 reference.
  license: {id: apache-2.0}
