# yaml-language-server: $schema=../../schemas/recipe.schema.json
# A server of our own, from a Dockerfile: sentence embeddings with onnxruntime on the CPU.
schema: "5.1"
repo: tt-model/minilm-embeddings-cpu
name: minilm-embeddings-cpu
kind: http-server
arch: cpu

# The server finds these files in the folder that TT_MODEL_WEIGHTS_DIR names.
weights:
  repo: Xenova/all-MiniLM-L6-v2
  revision: 751bff37182d3f1213fa05d7196b954e230abad9
  allow_patterns: [onnx/model.onnx, tokenizer.json]

source:
  dockerfile: Dockerfile

serve:
  hardware: cpu

extensions:
  port: 8000
  health: /health
  examples:
    - name: embed
      path: /v1/embeddings
      body: {input: A cat sat on the mat.}
      expect: '"embedding"'
    - name: embed-batch
      path: /v1/embeddings
      body: {input: ["How do I reset my password?", "I forgot my login.", "The soup needs more salt."]}
      expect: '"index": 2'

verify:
  - import numpy, onnxruntime, tokenizers

card:
  description: all-MiniLM-L6-v2 on the CPU. It turns English sentences into vectors of 384 numbers.
  usage: Each vector has length 1, so the dot product of two is their cosine similarity.
  limitations: |
    - A text is cut after 256 tokens, and a request takes at most 256 texts.
    - The server checks no API key, and embeds the texts of a request one after another.
  pipeline_tag: feature-extraction
  license: {id: apache-2.0}
