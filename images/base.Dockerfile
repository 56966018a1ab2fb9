# The image of a recipe that names `source.base_image`.
#
# `tt-model package` supplies the context (src/ttmodel/builder/context.py). Recipe values are passed
# as files in it, never interpolated into this one. The host's proxy, index and CA settings are passed as
# secrets, so no layer, history entry or cache key contains them. `package` then adds the model code as
# the last layer, at /opt/model.
#
# There is no `# syntax` line: it would need a registry, and Docker 20.10 supports everything used here.

ARG BASE_IMAGE=scratch
FROM ${BASE_IMAGE}

USER 0:0
# install.sh creates this environment only when the base image's Python does not allow installing packages.
ENV PATH=/opt/tt-venv/bin:${PATH}

RUN --mount=type=bind,source=install.sh,target=/.tt-install.sh \
    --mount=type=bind,source=apt,target=/.tt-input \
    --mount=type=secret,id=host-env,target=/.tt-host-env,mode=0444 \
    --mount=type=secret,id=host-ca,target=/.tt-host-ca,mode=0444 \
    ["/bin/sh", "/.tt-install.sh", "apt"]

RUN --mount=type=bind,source=install.sh,target=/.tt-install.sh \
    --mount=type=bind,source=pip,target=/.tt-input \
    --mount=type=secret,id=host-env,target=/.tt-host-env,mode=0444 \
    --mount=type=secret,id=host-ca,target=/.tt-host-ca,mode=0444 \
    ["/bin/sh", "/.tt-install.sh", "pip"]

RUN --mount=type=bind,source=install.sh,target=/.tt-install.sh \
    --mount=type=bind,source=steps,target=/.tt-input \
    --mount=type=secret,id=host-env,target=/.tt-host-env,mode=0444 \
    --mount=type=secret,id=host-ca,target=/.tt-host-ca,mode=0444 \
    ["/bin/sh", "/.tt-install.sh", "steps"]

ENV PYTHONPATH=/opt/model${PYTHONPATH:+:${PYTHONPATH}}
WORKDIR /opt/model

# A launch sets the whole command and the uid, so the base image's defaults are cleared.
ENTRYPOINT []
CMD []
HEALTHCHECK NONE
USER 1000:1000
