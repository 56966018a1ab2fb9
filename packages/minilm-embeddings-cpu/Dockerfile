FROM debian:bookworm-slim

RUN apt-get update \
    && apt-get install -y --no-install-recommends python3-venv \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /app
COPY requirements.txt .
# `tt-model package` offers this host's index and CA settings as two secrets. A plain `docker build` needs neither.
RUN --mount=type=secret,id=host-env,target=/.tt-host-env --mount=type=secret,id=host-ca,target=/.tt-host-ca \
    if [ -f /.tt-host-env ]; then . /.tt-host-env; fi \
    && python3 -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir --no-compile --no-deps -r requirements.txt
ENV PATH=/opt/venv/bin:$PATH

COPY server.py .
EXPOSE 8000
CMD ["python3", "server.py"]
