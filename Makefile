# Each target sets up what it needs: system packages, a virtualenv in .venv, and the build.
# PYTHON=python3.12 chooses the interpreter from which a new .venv is made.

BIN := .venv/bin
C_FILES = $(shell find benchmarks cext tests -name '*.[ch]')

# Debian puts nats-server in /usr/sbin, which only root has on the path.
export PATH := $(CURDIR)/$(BIN):$(PATH):/usr/sbin

.PHONY: help demo test lint format bench soak clean
.NOTPARALLEL:

help:
	@echo 'make demo     stream a year of flights from Spark through RBMQ (takes CONFIG=file)'
	@echo 'make test     run the linters, the tests over every transport, and the sanitizers'
	@echo 'make lint     run the linters alone'
	@echo 'make format   format the Python and C sources'
	@echo 'make bench    measure RBMQ beside its peers, and the Spark sink (takes QUICK=1)'
	@echo 'make soak     cut connections under load for ten minutes, and check counts and memory'
	@echo 'make clean    remove .venv and all that was built'

# The shell reads CONFIG from its environment, so that a file's name stays one word.
demo:
	@tools/setup demo
	@$(BIN)/python -m examples.flights $${CONFIG:+--config="$$CONFIG"}

test:
	@tools/setup test
	@$(MAKE) --no-print-directory lint
	tools/per-transport $(BIN)/python -m pytest
	tools/test-rdma $(BIN)/python
	ROCKETBUFS_TEST_EFFORT=0.3 tools/sanitize $(BIN)/python

lint:
	@tools/setup lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/cython-lint cext/bindings
	@echo 'clang-format --dry-run -Werror (benchmarks, cext, tests)'
	@$(BIN)/clang-format --dry-run -Werror $(C_FILES)
	$(BIN)/lint-imports

format:
	@tools/setup lint
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(C_FILES)

bench:
	@tools/setup bench
	$(BIN)/python -m benchmarks $(if $(QUICK),--quick)
	$(BIN)/python -m benchmarks.spark_sink --json bench-results/spark.json \
		$(if $(QUICK),--rows 1000000 --repeats 3)

soak:
	@tools/setup lint
	ROCKETBUFS_SOAK_SECONDS=$${ROCKETBUFS_SOAK_SECONDS:-600} \
		$(BIN)/python -m pytest -s tests/rbmq/test_soak.py -m tcp_only

clean:
	rm -rf .venv build dist *.egg-info .hypothesis .*_cache
	find . -name .git -prune -o \( -name __pycache__ -o -name '*.so' \) -prune -exec rm -rf {} +
