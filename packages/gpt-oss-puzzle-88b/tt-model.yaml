# yaml-language-server: $schema=../../schemas/recipe.schema.json
# gpt-oss-puzzle-88B on one NVIDIA RTX PRO 6000. README.md names the source of each value.
schema: "5.1"
repo: tt-model/gpt-oss-puzzle-88b
name: gpt-oss-puzzle-88b
kind: vllm
arch: cuda

weights:
  repo: nvidia/gpt-oss-puzzle-88B
  revision: 9c0e0746a0d2218b28cc7b2cb3ce4e1a2f50fdb2

source:
  # You supply it: this commit of github.com/fakoli/anvil-vllm, which adds the model's architecture.
  base_image: anvil-vllm:gpt-oss-puzzle-485463b3498ed3ffcf0c8fcb52c1670a21be5d82

serve:
  hardware: gpu
  max_model_len: 131072
  max_num_seqs: 8
  capabilities: {tool_parser: openai}
  args:
    - [--served-model-name, gpt-oss-puzzle-88b]
    - --trust-remote-code
    - [--tensor-parallel-size, "1"]
    - [--moe-backend, marlin]
    - [--kv-cache-dtype, fp8]
    - --enable-prefix-caching
    - [--override-generation-config, '{"eos_token_id":[200002,199999,200012]}']
    - [--max-num-batched-tokens, "8192"]
    - [--stream-interval, "20"]
    - [--gpu-memory-utilization, "0.95"]
    - [--max-cudagraph-capture-size, "8"]
  env:
    CUDA_DEVICE_ORDER: PCI_BUS_ID
    FLASHINFER_CUDA_ARCH_LIST: 12.0f
    TIKTOKEN_RS_CACHE_DIR: /data/tiktoken-rs-cache
    VLLM_USE_V2_MODEL_RUNNER: "0"

extensions:
  side_files:
    # The vocabulary. openai_harmony looks in its cache for the SHA-1 of the URL, and downloads it if it is not there.
    - path: /data/tiktoken-rs-cache/fb374d419588a4632f3f557e76b4b70aebbca790
      url: https://openaipublic.blob.core.windows.net/encodings/o200k_base.tiktoken
      sha256: 446a9538cb6c348e3516120d7c08b09f57c36495e2acfffe59a5bf8b0cfb1a2d
  guards:
    - flag: --override-generation-config
      reason: The checkpoint does not stop at token 200012, the end of a tool call. Without this flag, some calls get HTTP 500.

verify:
  - |
    import importlib.util, pathlib
    registry = pathlib.Path(importlib.util.find_spec("vllm").origin).parent / "model_executor/models/registry.py"
    assert "GptOssPuzzleForCausalLM" in registry.read_text(), "the base image is not the fork"

card:
  description: NVIDIA's 88B variant of gpt-oss, with MXFP4 experts on Marlin kernels and an FP8 KV cache.
  status: Unverified. Its source qualified it on one local GPU on 2026-07-17, where one tool-call check failed.
  prerequisites: "- An RTX PRO 6000 Blackwell with 96 GB"
  performance: |
    [Anvil Serving](https://github.com/fakoli/anvil-serving) measured these figures on an RTX PRO 6000 Blackwell Max-Q,
    with the earlier commit `1bf3b12d5` of its vLLM fork, and not on this build. They are no controlled benchmark.

    | Measure | Result |
    |---|---|
    | Output with eight active requests, from the server's log | About 575 to 605 tokens/s in all |
    | First token, for five short prompts | 0.38 s at the median, and 0.68 s at the 95th percentile |
    | KV cache | 2,819,653 tokens, or 21.51 requests of 131,072 |
    | GPU memory in use | 93,480 of 97,887 MiB |
    | GPQA, 1,584 evaluations | 65.72% |
  limitations: |
    - At commit `1bf3b12d5`, all three calls of the tool `record_weather_zip` failed with HTTP 500: the model wrote a
      token before harmony's start token, and the parser raised `HarmonyError`. All 20 calls of another tool
      succeeded. For that reason the source left its recipe unverified. This package takes the later commit and the
      end tokens with which the source reports the failure fixed; that has not been checked on this build.
    - In the same run, one of three unified diffs had a stray space, and failed a strict check.
    - The image's kernels are compiled for compute capability 12.0 alone.
    - The server is a fork of vLLM, tested on one model of GPU.
