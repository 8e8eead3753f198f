PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test test-slow test-floors test-faults test-llama-cpp families rehearse performance performance-images lint format options gpu-check

demo: .venv/.runtime
	$(BIN)/python finetune.py

# Two tests at a time, because the ranks of one spend much of their time waiting for each other.
test: lint
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal

test-slow: .venv/.dev
	$(BIN)/python -m pytest -m slow

# All tests on the lowest version that setup.cfg allows of each package, in an environment of their own.
test-floors: .venv-floors/.dev
	.venv-floors/bin/python -m pytest -m ''

# 200 SIGKILLs at random moments, each followed by a restart.
test-faults: .venv/.dev
	$(BIN)/python -m tests.checkpoint.faults

# Sampling from llama.cpp's real server, such as conda-forge's. LLAMA_SERVER is that program, if it is not on the PATH.
LLAMA_SERVER ?= llama-server
test-llama-cpp: .venv/.llama-cpp
	LLAMA_SERVER=$(LLAMA_SERVER) $(BIN)/python -m pytest -m slow tests/inference/server/test_llama_cpp.py

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --package zerotune --package bench
	$(BIN)/lint-imports

format: .venv/.dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

# Every model type in transformers, against its own forward pass. It rewrites docs/model-types.md.
families: .venv/.dev
	$(BIN)/python -m tests.model.sweep

# Large runs as one rank of a fake process group, held against the memory plan. CASES picks some.
rehearse: .venv/.dev
	$(BIN)/python -m bench.rehearse $(CASES)

# Every comparison with TRL, in about an hour. It rewrites the table in docs/performance.md. DATA is the datasets' folder.
performance: .venv/.dev
	$(BIN)/python -m bench.table $(DATA)

# SFT, DPO and GRPO on images against TRL, and then the memory with many images. FLAGS go to the comparison.
performance-images: .venv/.dev
	$(BIN)/python -m bench.images $(FLAGS)
	$(BIN)/python -m bench.image_memory

options: .venv/.runtime
	$(BIN)/python -m zerotune.settings.docs_page > docs/options.md
	$(BIN)/python -m zerotune.api.stubs > zerotune/api/keywords.py
	$(BIN)/python -m zerotune.settings.recipes.page > docs/migrating.md

# Installs nothing and downloads nothing: it runs in the host's own Python. PARTS picks some, as in PARTS=sft-1b.
gpu-check:
	$(PYTHON) -m bench.gpu_check $(PARTS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.runtime: setup.cfg constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/.dev: setup.cfg constraints.txt | $(BIN)/python
	$(INSTALL) '.[dev,bench,quant,tensorboard,mlflow]'
	touch $@ .venv/.runtime

.venv/.llama-cpp: .venv/.dev
	$(INSTALL) '.[llama-cpp]'
	touch $@

.venv-floors/.dev: setup.cfg
	$(PYTHON) -m venv .venv-floors
	grep -oE '[a-z]+>=[0-9.]+' setup.cfg | sed 's/>=/==/' > .venv-floors/floors.txt
	.venv-floors/bin/python -m pip install --quiet --constraint .venv-floors/floors.txt --editable '.[dev,bench,quant,tensorboard,mlflow]'
	touch $@
