# The image of a recipe that names `source.tt_metal`, for every kind.
#
# `tt-model package` supplies the context (src/ttmodel/builder/tenstorrent.py). As in base.Dockerfile,
# recipe values are passed as files, the host's settings are passed as secrets, and there is no `# syntax` line.
#
#   toolchain ─┬─ compiled ── ttnn ─┬─ server ── additions
#              └─ tt-smi            └─ trimmed
#
# Each stage copies only its inputs, so a change leaves the stages before it cached. The last stage
# copies what serving needs from them. `package` then adds the model code as the last layer, at /opt/tt-metal.

ARG BUILDER_IMAGE=scratch
ARG BASE_IMAGE=scratch


# Installs uv, a Python that does not depend on the builder image, and a virtual environment.
FROM ${BUILDER_IMAGE} AS toolchain
USER 0:0
ENV VIRTUAL_ENV=/opt/tt-venv PATH=/opt/tt-venv/bin:${PATH}:/.tt/uv/bin
COPY scripts/uv.sh scripts/toolchain.sh /.tt/
COPY toolchain /.tt/toolchain
RUN --mount=type=cache,id=tt-model-uv,target=/.tt-uv-cache \
    --mount=type=secret,id=host-env,target=/.tt-host-env \
    --mount=type=secret,id=host-ca,target=/.tt-host-ca \
    ["/bin/bash", "/.tt/toolchain.sh"]


# `tt-model stop` resets chips with this. A separate environment isolates its pinned versions from the server's.
FROM toolchain AS tt-smi
COPY scripts/python.sh /.tt/
RUN --mount=type=cache,id=tt-model-uv,target=/.tt-uv-cache \
    --mount=type=secret,id=host-env,target=/.tt-host-env \
    --mount=type=secret,id=host-ca,target=/.tt-host-ca \
    ["/bin/bash", "/.tt/python.sh", "tt-smi"]


# The slowest stage. The tree excludes its models, so that a change to one does not invalidate it.
FROM toolchain AS compiled
COPY tt-metal /opt/tt-metal
COPY scripts/compile.sh /.tt/
COPY version /.tt/version
RUN --mount=type=cache,id=tt-model-ccache,target=/ccache \
    --mount=type=cache,id=tt-model-cpm,target=/cpm,sharing=locked \
    --mount=type=secret,id=host-env,target=/.tt-host-env \
    --mount=type=secret,id=host-ca,target=/.tt-host-ca \
    ["/bin/bash", "/.tt/compile.sh"]


FROM compiled AS ttnn
COPY scripts/python.sh /.tt/
RUN --mount=type=cache,id=tt-model-uv,target=/.tt-uv-cache \
    --mount=type=secret,id=host-env,target=/.tt-host-env \
    --mount=type=secret,id=host-ca,target=/.tt-host-ca \
    ["/bin/bash", "/.tt/python.sh", "ttnn"]


# tt-metal without the files that only its build needs. Its sources remain, because kernels are compiled at startup.
FROM ttnn AS trimmed
COPY scripts/trim.sh /.tt/
RUN ["/bin/bash", "/.tt/trim.sh"]


# This stage is large and rarely changes: torch, and vLLM or the packages of another kind.
FROM ttnn AS server
COPY server /.tt/server
RUN --mount=type=cache,id=tt-model-uv,target=/.tt-uv-cache \
    --mount=type=secret,id=host-env,target=/.tt-host-env \
    --mount=type=secret,id=host-ca,target=/.tt-host-ca \
    ["/bin/bash", "/.tt/python.sh", "server"]


# This stage is small and changes often: the plugin, the installable parts of the model code, and the author's wheels.
FROM server AS additions
COPY additions /.tt/additions
RUN --mount=type=cache,id=tt-model-uv,target=/.tt-uv-cache \
    --mount=type=secret,id=host-env,target=/.tt-host-env \
    --mount=type=secret,id=host-ca,target=/.tt-host-ca \
    ["/bin/bash", "/.tt/python.sh", "additions"]


FROM ${BASE_IMAGE}
USER 0:0

RUN --mount=type=bind,source=install.sh,target=/.tt-install.sh \
    --mount=type=bind,source=scripts/libraries,target=/.tt-input/packages \
    --mount=type=secret,id=host-env,target=/.tt-host-env,mode=0444 \
    --mount=type=secret,id=host-ca,target=/.tt-host-ca,mode=0444 \
    ["/bin/sh", "/.tt-install.sh", "apt", "source.ubuntu"]

# Ubuntu 24.04 already uses uid 1000. A launch runs under the caller's uid, so these directories are world-writable.
RUN if existing_user=$(id -nu 1000 2>/dev/null); then userdel "$existing_user"; fi \
    && groupadd --non-unique --gid 1000 tt \
    && useradd --uid 1000 --gid 1000 --home-dir /home/tt --no-log-init --shell /bin/bash tt \
    && install -d -m 1777 /home/tt /home/tt/work /home/tt/work/logs /cache \
    && ln -s /opt/tt-smi/bin/tt-smi /usr/local/bin/tt-smi

COPY --from=toolchain /opt/openmpi-v5.0.7-ulfm /opt/openmpi-v5.0.7-ulfm
COPY --from=toolchain /usr/local/share/uv /usr/local/share/uv
COPY --from=tt-smi /opt/tt-smi /opt/tt-smi
COPY --from=compiled /opt/tenstorrent /opt/tenstorrent
COPY --from=trimmed --chown=1000:1000 /opt/tt-metal /opt/tt-metal
COPY --from=server /opt/tt-venv /opt/tt-venv
COPY --from=server /opt/vllm /opt/vllm
COPY scripts/entrypoint.sh /usr/local/bin/entrypoint.sh

ENV VENV=/opt/tt-venv \
    VIRTUAL_ENV=/opt/tt-venv \
    PATH=/opt/tt-venv/bin:${PATH} \
    TT_METAL_RUNTIME_ROOT=/opt/tt-metal \
    TT_METAL_HOME=/opt/tt-metal \
    PYTHONPATH=/opt/tt-metal \
    LD_LIBRARY_PATH=/opt/tt-metal/build/lib:/opt/openmpi-v5.0.7-ulfm/lib

RUN --mount=type=bind,source=install.sh,target=/.tt-install.sh \
    --mount=type=bind,source=apt,target=/.tt-input \
    --mount=type=secret,id=host-env,target=/.tt-host-env,mode=0444 \
    --mount=type=secret,id=host-ca,target=/.tt-host-ca,mode=0444 \
    ["/bin/sh", "/.tt-install.sh", "apt"]

# A COPY would duplicate the whole environment. This layer contains only what `additions` changed in it.
RUN --mount=type=bind,source=scripts/mirror.py,target=/.tt-mirror.py \
    --mount=type=bind,from=additions,source=/opt/tt-venv,target=/.tt-input \
    ["python", "-ISB", "/.tt-mirror.py", "/.tt-input", "/opt/tt-venv"]

RUN --mount=type=bind,source=install.sh,target=/.tt-install.sh \
    --mount=type=bind,source=steps,target=/.tt-input \
    --mount=type=secret,id=host-env,target=/.tt-host-env,mode=0444 \
    --mount=type=secret,id=host-ca,target=/.tt-host-ca,mode=0444 \
    ["/bin/sh", "/.tt-install.sh", "steps"]

ENV HF_HOME=/hf TT_METAL_CACHE=/cache HOME=/home/tt USER=tt LOGNAME=tt
WORKDIR /home/tt/work
ENTRYPOINT ["/usr/local/bin/entrypoint.sh"]
CMD []
HEALTHCHECK NONE
USER 1000:1000
