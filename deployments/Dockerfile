# From the repository's root: docker build --file deployments/Dockerfile --tag rowmill .
ARG VLLM_VERSION=v0.35.0
FROM vllm/vllm-openai:${VLLM_VERSION}

# Rowmill gets an environment of its own, so that Prefect's pins and vLLM's never meet. It finds `vllm` on PATH.
ARG EXTRAS=s3,gcs
COPY pyproject.toml constraints.txt README.md /tmp/rowmill/
COPY rowmill /tmp/rowmill/rowmill
COPY flows /tmp/rowmill/flows
COPY tasks /tmp/rowmill/tasks
COPY validation /tmp/rowmill/validation
RUN uv venv --python python3 /opt/rowmill \
    && uv pip install --python /opt/rowmill --no-cache --compile-bytecode \
        --constraint /tmp/rowmill/constraints.txt "/tmp/rowmill[${EXTRAS}]" \
    && ln -sf /opt/rowmill/bin/rowmill /opt/rowmill/bin/prefect /usr/local/bin/ \
    && rm -r /tmp/rowmill

ENV PYTHONUNBUFFERED=1 \
    DO_NOT_TRACK=1
WORKDIR /work

# The base image's entrypoint is `vllm serve`. A Prefect worker passes its whole command as arguments.
ENTRYPOINT []
CMD ["rowmill", "--help"]
