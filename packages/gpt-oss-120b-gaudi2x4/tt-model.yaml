# yaml-language-server: $schema=../../schemas/recipe.schema.json
# gpt-oss-120b on four Intel Gaudi 2 cards. README.md names the source of each value.
schema: "5.1"
repo: tt-model/gpt-oss-120b-gaudi2x4
name: gpt-oss-120b-gaudi2x4
kind: vllm
arch: gaudi2

weights:
  repo: openai/gpt-oss-120b
  revision: b5c939de8f754692c1647ca79fbf85e8c1e70f8a
  ignore_patterns: ["original/*", "metal/*"]

source:
  # You supply it: vllm-gaudi v0.26.0 (b059f9c) and vLLM 568afb3a, on Gaudi software 1.24.1.
  base_image: vllm-gaudi:v0.26.0

serve:
  hardware: gaudi2x4
  max_model_len: 131072
  max_num_seqs: 16
  block_size: 128
  capabilities: {tool_parser: openai, reasoning_parser: openai_gptoss}
  args:
    - [--tensor-parallel-size, "4"]
    - --enable-expert-parallel
    - [--gpu-memory-utilization, "0.9"]
    - [--max-num-batched-tokens, "2048"]
    - --enable-chunked-prefill
    - --enable-prompt-tokens-details
    - --trust-remote-code
  env:
    HPU_FUSED_MOE: "1"
    HPU_MXFP4_NATIVE: "1"
    PT_HPU_ENABLE_LAZY_COLLECTIVES: "true"
    PT_HPU_LAZY_MODE: "1"
    PT_HPU_QKV_SLICE_SEQ_LEN_THLD: "128"
    TIKTOKEN_RS_CACHE_DIR: /data/tiktoken-rs-cache
    VLLM_DECODE_BS_BUCKET_MAX: "16"
    VLLM_DECODE_BS_BUCKET_MIN: "1"
    VLLM_DECODE_BS_BUCKET_STEP: "1"
    VLLM_ENGINE_ITERATION_TIMEOUT_S: "7200"
    VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS: "1800"
    VLLM_EXPONENTIAL_BUCKETING: "True"
    VLLM_PROMPT_BS_BUCKET_MAX: "16"
    VLLM_PROMPT_BS_BUCKET_MIN: "1"
    VLLM_PROMPT_BS_BUCKET_STEP: "1"
    VLLM_RPC_TIMEOUT: "7200000"
    VLLM_SKIP_WARMUP: "true"

extensions:
  apt: [ca-certificates, git]
  build:
    # The cookbook's fixes patch the installed vLLM. They fail the build if the image is not the one they expect.
    - |
      git init --quiet /tmp/cookbook
      git -C /tmp/cookbook fetch --depth 1 https://github.com/thediymaker/gaudi-cookbook \
        12d9f14251bb107e18ddda2a151b29c505b6a4f1
      git -C /tmp/cookbook checkout --quiet FETCH_HEAD
      python3 /tmp/cookbook/fixes/apply_all.py --profile v0.26.0 gptoss-harmony-parse-recovery
      rm -rf /tmp/cookbook
  side_files:
    # The vocabulary. openai_harmony looks in its cache for the SHA-1 of the URL, and downloads it if it is not there.
    - path: /data/tiktoken-rs-cache/fb374d419588a4632f3f557e76b4b70aebbca790
      url: https://openaipublic.blob.core.windows.net/encodings/o200k_base.tiktoken
      sha256: 446a9538cb6c348e3516120d7c08b09f57c36495e2acfffe59a5bf8b0cfb1a2d
  # The host's driver must be from the same release as the image.
  driver: {min: 1.24.1, max: 1.24.1}
  guards:
    - flag: --reasoning-parser
      except: [openai_gptoss]
      reason: Without openai_gptoss, the model's reasoning ends up in the arguments of its tool calls.
    - env: HPU_MXFP4_NATIVE
      values: ["0"]
      reason: In BF16 the experts need a kernel that overflows Gaudi 2's instruction cache, and the device faults.
    - env: TIKTOKEN_RS_CACHE_DIR
      except: [/data/tiktoken-rs-cache]
      reason: The packaged vocabulary is there. Otherwise each start downloads it, and fails if that is interrupted.

verify:
  - import importlib.util; assert importlib.util.find_spec("vllm_gaudi"), "the base image lacks vllm-gaudi"

card:
  description: >-
    OpenAI's 117B mixture-of-experts reasoning model, of which 5.1B parameters are active, in its native MXFP4 and
    with expert parallelism.
  usage: A request's `reasoning_effort` can be `low`, `medium` or `high`. The server rejects `none`.
  performance: |
    The [Gaudi cookbook](https://github.com/thediymaker/gaudi-cookbook) measured these figures on its own image,
    not on this build. Each row is one run with about 3,200 tokens in and 1,024 out, at `--max-num-seqs 32`:

    | Users | Tokens/s per user | Tokens/s in all | First token (s) |
    |--:|--:|--:|--:|
    | 1 | 57.0 | 57 | 0.61 |
    | 4 | 20.1 | 78 | 1.94 |
    | 16 | 10.0 | 150 | 6.57 |
    | 32 | 8.9 | 253 | 13.20 |

    With this package's 16 sequences, about 4,100 tokens in and 1,700 out, it saw 71.7 tokens/s in all for 4 users and
    133.9 for 16. A prompt of about 107,000 tokens took 78 to 99 s to its first token. The KV cache holds 3.7 million
    tokens, so memory is not what limits the number of users. At 32 sequences, 49 of 50 GSM8K answers were right.
  limitations: |
    - Sampling penalties have no effect with asynchronous scheduling, which is the default.
    - Some clients have trouble in agent sessions of many turns.
    - The experts run on the stock kernel. The cookbook's own MXFP4 kernel, which decodes about three times as fast
      for 4 users, is not included.
  license: {id: apache-2.0}
