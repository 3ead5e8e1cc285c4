# Each target sets up what it needs: system packages, a virtualenv in .venv, and the build.
# PYTHON=python3.12 chooses the interpreter from which a new .venv is made.

BIN := .venv/bin
SPARK35 := build/spark35
NEWEST := build/newest
NEWEST_ETCD := build/conda-etcd/bin
PYTEST := -m pytest -q -n auto --durations=10
C_FILES = $(shell find benchmarks cext tests -name '*.[ch]')
# The compiled modules that this machine has built: those for TLS and RDMA are optional.
COMPILED = $(shell find rocketnet rocketbufs rbmq -name '*.pyx' | while read -r source; do \
	ls $${source%.pyx}.*.so >/dev/null 2>&1 && echo $${source%.pyx} | tr / .; done)

# Debian puts nats-server in /usr/sbin, which only root has on the path.
export PATH := $(CURDIR)/$(BIN):$(PATH):/usr/sbin
# Container images often set this, and then every process that a test starts compiles the project.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help demo demo-cluster demo-video demo-market demo-book demo-context
.PHONY: lint format bench soak fuzz clean
.PHONY: test test-all test-slow test-sanitizers test-rdma test-spark35 test-newest
.NOTPARALLEL:

help:
	@echo 'make demo          stream a year of flights from Spark through RBMQ (takes CONFIG=file)'
	@echo 'make demo-cluster  the same through a cluster of three brokers (CONFIG)'
	@echo 'make demo-video    serve live video, and say where to watch (CONFIG, FILE=video, DURATION=s)'
	@echo 'make demo-market   replay an exchange feed to subscribers, and price bars on Spark (CONFIG)'
	@echo 'make demo-book     match orders on workers that get killed, and check every trade (CONFIG)'
	@echo 'make demo-context  dim street lights through an NGSI v2 context broker (CONFIG)'
	@echo 'make test          run the linters and the quick tests, in a few minutes (WORKERS=n)'
	@echo 'make test-all      run those and all the others, in about 75 minutes; see docs/development.md'
	@echo 'make lint          run the linters alone'
	@echo 'make format        format the Python and C sources'
	@echo 'make bench         measure RBMQ beside its peers, and its logs, filters and Spark (QUICK=1)'
	@echo 'make soak          cut connections under load for ten minutes, and check counts and memory'
	@echo 'make fuzz          fuzz the parsers of frames, records and logs for ten minutes (FUZZ_SECONDS=n)'
	@echo 'make clean         remove .venv and all that was built'

# The shell reads CONFIG and FILE from its environment, so that a file's name stays one word.
demo:
	@tools/setup demo
	@$(BIN)/python -m examples.flights $${CONFIG:+--config="$$CONFIG"}

demo-cluster:
	@tools/setup cluster
	@$(BIN)/python -m examples.flights --cluster $${CONFIG:+--config="$$CONFIG"}

demo-video:
	@tools/setup video
	@$(BIN)/python -m examples.video $${CONFIG:+--config="$$CONFIG"} $${FILE:+--file="$$FILE"} \
		$${DURATION:+--seconds="$$DURATION"}

demo-market:
	@tools/setup demo
	@$(BIN)/python -m examples.market $${CONFIG:+--config="$$CONFIG"}

demo-book:
	@tools/setup demo
	@$(BIN)/python -m examples.market.book $${CONFIG:+--config="$$CONFIG"}

demo-context:
	@tools/setup context
	@$(BIN)/python -m examples.context_broker $${CONFIG:+--config="$$CONFIG"}

test:
	@tools/setup test
	@$(MAKE) --no-print-directory lint
	$(BIN)/python $(PYTEST) -m 'not slow'

test-all: test test-slow test-sanitizers test-rdma test-spark35 test-newest

test-slow:
	@tools/setup slow
	$(BIN)/python $(PYTEST) -m slow

test-sanitizers:
	@tools/setup sanitizers
	tools/sanitize $(BIN)/python

test-rdma:
	@tools/setup rdma
	tools/test-rdma $(BIN)/python

test-spark35:
	@tools/setup spark35
	JAVA_HOME="$$PWD/$(SPARK35)/java" PYTHONPATH="$$PWD/$(SPARK35)/packages" \
		$(BIN)/python $(PYTEST) $(addprefix tests/spark_connector/,on_spark35.py test_columns.py \
		test_batches.py test_writer.py test_exactly_once.py test_cluster.py)

test-newest:
	@tools/setup newest
	@$(NEWEST)/bin/python -V
	ROCKETBUFS_TEST_EFFORT=0.3 $(NEWEST)/bin/python $(PYTEST) -m 'not slow' --transport=tcp \
		tests/rocketnet tests/rocketbufs tests/rbmq
	if [ -x $(NEWEST_ETCD)/etcd ]; then \
		export PATH="$$PWD/$(NEWEST_ETCD):$$PATH" && etcd --version && \
		$(NEWEST)/bin/python $(PYTEST) --transport=tcp $(addprefix tests/rbmq/broker/cluster/, \
			test_registry.py test_membership.py test_joining.py); \
	fi

lint:
	@tools/setup lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@echo 'stubtest (the compiled modules)'
	@$(BIN)/python -m mypy.stubtest --concise --mypy-config-file pyproject.toml \
		--ignore-disjoint-bases --allowlist tools/stubtest-allowlist $(COMPILED)
	$(BIN)/cython-lint cext rocketnet rocketbufs rbmq
	@echo 'clang-format --dry-run -Werror (benchmarks, cext, tests)'
	@$(BIN)/clang-format --dry-run -Werror $(C_FILES)
	$(BIN)/python tools/lint-imports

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
	$(if $(QUICK),,$(BIN)/python -m benchmarks.spark_source --json bench-results/spark-source.json)
	$(if $(QUICK),,$(BIN)/python -m benchmarks.filters --json bench-results/filters.json)
	$(if $(QUICK),,$(BIN)/python -m benchmarks.tenants --json bench-results/tenants.json)
	$(if $(QUICK),,$(BIN)/python -m benchmarks.matching --json bench-results/matching.json)
	$(if $(QUICK),,$(BIN)/python -m benchmarks.plan --json bench-results/plan.json)

soak:
	@tools/setup lint
	ROCKETBUFS_SOAK_SECONDS=$${ROCKETBUFS_SOAK_SECONDS:-600} \
		$(BIN)/python -m pytest -s tests/rbmq/test_soak.py -m tcp_only

fuzz:
	@tools/setup fuzz
	tools/fuzz

clean:
	rm -rf .venv build dist *.egg-info .hypothesis .*_cache
	find . -name .git -prune -o \( -name __pycache__ -o -name '*.so' \) -prune -exec rm -rf {} +
