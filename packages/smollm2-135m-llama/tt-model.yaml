# llama.cpp on an x86-64 CPU with a small chat model: the package to try first.
schema: "5.1"
repo: tt-model/smollm2-135m-llama
name: smollm2-135m-llama
kind: llama-cpp
arch: cpu

weights:
  repo: HuggingFaceTB/SmolLM2-135M-Instruct
  revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
  allow_patterns: [config.json, model.safetensors, tokenizer.json, tokenizer_config.json]

source:
  base_image: debian:bookworm-slim
  code: [convert.py, start.sh]

runtime:
  lock: requirements.lock
  # The repo has no GGUF, so the first start converts the weights into the compile cache.
  program: convert-and-serve
  model: /weight-cache/smollm2-135m-instruct-q8_0.gguf

extensions:
  apt: [ca-certificates, libgomp1, python3-venv]
  build:
    # Takes llama-server and the libraries that it loads from conda-forge's packages, which are 930 MB in full.
    - |
      scratch=$(mktemp -d)
      python3 -m pip install --quiet --no-cache-dir --no-compile --no-deps --target "$scratch/client" py-rattler==0.30.0
      cd "$scratch"
      PYTHONPATH=client python3 -B - <<'PY'
      import asyncio, os, sys
      from rattler.networking import Client
      from rattler.package_streaming import download_and_extract

      CHANNEL = "https://conda.anaconda.org/conda-forge/linux-64"
      PACKAGES = {
          "llama.cpp-9222-cpu_mkl_h261e0c4_0": "4d5b097a4996dc407c01f4ff3351a88e0763b392f8547f2b7fa16a18b049be2c",
          "mkl-2026.1.0-hd2095e1_245": "a2699b4db5f93ae7211249f5b8df4981c22765c392cc6d34c18d76994fe3b327",
          "libgcc-16.2.0-ha9f2e26_7": "e031634c3a928f9594eba868bc46ef5230d6571a364a0c63215b06c4563bfcea",
          "libstdcxx-16.2.0-h934c35e_7": "fa7018298629fc429971fffd6ecba3d27a7b02e4e890d6a93ea01ffebe8cb745",
          "libvulkan-loader-1.4.357.0-h0e34353_2": "a70c25b66321ee77f9892b205e3247263c400803f543dc8aca53d569a59c5a77",
          "openssl-3.6.5-h781a0a9_0": "9c1533f1cf784f0e250919c0c9762d0b0e6bc727a79290ffb7cea1ceca1d038c",
      }

      async def fetch(package):
          url = f"{CHANNEL}/{package}.conda"
          digest, _ = await download_and_extract(Client.default_client(), url, "conda/" + package.rsplit("-", 2)[0])
          if digest.hex() != PACKAGES[package]:
              sys.exit(f"error: {url} has the SHA-256 {digest.hex()}, and the recipe pins {PACKAGES[package]}")

      async def fetch_all():
          await asyncio.gather(*map(fetch, PACKAGES))

      asyncio.run(fetch_all())
      # The client's threads can abort Python while it shuts down.
      os._exit(0)
      PY
      cd conda
      prefix=/opt/llama.cpp
      mkdir -p $prefix/bin $prefix/lib $prefix/licenses
      # Builds before 10010 allow every web origin, and have no setting for it. Renaming the header allows none.
      LC_ALL=C sed -i s/Access-Control-Allow-Origin/X-Disabled-Cors-Origin-Name/g llama.cpp/bin/llama-server
      mv llama.cpp/bin/llama-server $prefix/bin
      mv llama.cpp/lib/*.so.* libgcc/lib/libgcc_s.so.1 libstdcxx/lib/libstdc++.so.* \
        libvulkan-loader/lib/libvulkan.so.* openssl/lib/libssl.so.3 openssl/lib/libcrypto.so.3 $prefix/lib
      # MKL loads these at the first long prompt, so ldd does not list them.
      for part in rt core intel_lp64 gnu_thread def avx2; do mv mkl/lib/libmkl_$part.so.3 $prefix/lib; done
      for package in *; do
        for folder in "$package/info/licenses" "$package/share/licenses"; do
          if [ -d "$folder" ]; then cp -rLT "$folder" "$prefix/licenses/$package"; fi
        done
      done
      cd /
      rm -r "$scratch"
    # MKL's settings belong to the image, so that it also serves other models with `--image`.
    - |
      cat >/usr/local/bin/llama-server <<'SH'
      #!/bin/sh
      export MKL_THREADING_LAYER=GNU MKL_ENABLE_INSTRUCTIONS="${MKL_ENABLE_INSTRUCTIONS:-AVX2}"
      exec /opt/llama.cpp/bin/llama-server "$@"
      SH
      printf '#!/bin/sh\nexec sh /opt/model/start.sh "$@"\n' >/usr/local/bin/convert-and-serve
      chmod 755 /usr/local/bin/llama-server /usr/local/bin/convert-and-serve

serve:
  hardware: cpu
  max_model_len: 4096
  env:
    GGUF_FILE: /weight-cache/smollm2-135m-instruct-q8_0.gguf

verify:
  - import convert, subprocess; subprocess.run(["llama-server", "--version"], check=True)

card:
  description: SmolLM2-135M-Instruct served by llama.cpp on the CPU, to try tt-model within minutes.
  limitations: >-
    A model of 135 million parameters gives short and often wrong answers. The image runs on x86-64 only,
    and its build of llama.cpp is made for any such CPU, not for speed.
  license:
    id: apache-2.0
