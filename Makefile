PYTHON ?= python3
BIN := .venv/bin
# Without compiled bytecode, imports take twice as long. uv does not read pip's settings by itself.
export UV_COMPILE_BYTECODE := 1
unexport PYTHONDONTWRITEBYTECODE
UV_INSTALL := $(BIN)/uv pip install --quiet --python .venv $(addprefix --find-links ,$(PIP_FIND_LINKS))

.PHONY: demo ui install test test-gpu services test-services lint

demo: .venv/.demo
	$(BIN)/rowmill run examples/reviews/job.yaml
	@$(BIN)/python examples/reviews/show.py

ui: .venv/.demo
	$(BIN)/python scripts/prefect-local $(ARGS)

install: .venv/.dev

test: .venv/.dev
	$(BIN)/pytest --numprocesses logical --maxprocesses 4 --dist loadgroup $(ARGS)

# Installs nothing, since .venv's torch may be for the CPU: PYTHON must have Rowmill, pytest and a torch for CUDA.
test-gpu: export HF_HUB_OFFLINE := 1
test-gpu:
	ROWMILL_TEST_DEVICE=cuda $(PYTHON) -P -m pytest tests/gpu $(ARGS)
	$(PYTHON) benchmarks/gpu.py
	PYTHONPATH="tests$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -P -m gpu.real_vllm

services: .venv/.dev
	scripts/install-service vllm mlserver seaweedfs ogx postgresql oldest-prefect chromium espeak-ng

test-services: services
	$(BIN)/pytest -m 'services or slow' --numprocesses 2 --dist loadfile $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	scripts/typecheck

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Rowmill needs Python 3.11 or later: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/.demo: pyproject.toml constraints.txt | $(BIN)/uv
	$(UV_INSTALL) --constraint constraints.txt --editable '.[transformers]'
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/uv
	$(UV_INSTALL) --constraint constraints.txt --editable '.[transformers,s3,gcs,ray,delta,datasets,sql,documents,audio]' --group dev
	@touch $@ .venv/.demo
