PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUF ?= npx --yes @bufbuild/buf@1.76.0
QUICK := $(addprefix --ignore tests/,benchmarks isolated sims frameworks peers ray screens soak) --numprocesses 3 --dist worksteal
LINKLESS := $(addprefix --ignore tests/,adapters bench identity results venvs launchers/test_shipping.py runner/test_saving.py)
BUILD_INPUTS := pyproject.toml setup.py src/rlmesh/_venvs/extensions.py $(wildcard $(addprefix src/rlmesh/_core/*.,pyx pxd h))

.PHONY: demo test test-grpc test-sims test-benchmarks test-benchmarks-full test-isolated test-frameworks test-peers test-ray test-screens test-versions test-oldest test-newest soak fuzz lint format proto bench

demo: $(VENV)/.built
	$(BIN)/python examples/demo.py

# The tests start hundreds of processes, which would each compile rlmesh if bytecode is not written.
test: $(VENV)/.test
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest $(QUICK)

# The same again, over gRPC in place of the same-host link.
test-grpc: $(VENV)/.test
	RLMESH_SAME_HOST=off $(BIN)/pytest $(QUICK) $(LINKLESS)

# Real simulators: about 1 GB, and Mesa (Debian's libosmesa6, libegl1, libegl-mesa0 and libopengl0).
test-sims: $(VENV)/.test $(VENV)/.sims
	$(BIN)/pytest tests/sims

# The built-in benchmarks, each in the environment that rlmesh builds for it: about 3 GB, and Mesa.
test-benchmarks: $(VENV)/.test $(VENV)/.sims
	$(BIN)/pytest tests/benchmarks --numprocesses 2 --dist worksteal

# Every task of LIBERO and of MT50.
test-benchmarks-full: $(VENV)/.test $(VENV)/.sims
	$(BIN)/pytest tests/benchmarks/exhaustive.py --numprocesses 2 --dist worksteal

# Environments for another minor version of Python, for which the core is compiled.
OTHER_PYTHON ?= python3.12
test-isolated: $(VENV)/.test
	OTHER_PYTHON=$(OTHER_PYTHON) $(BIN)/pytest tests/isolated

test-frameworks: $(VENV)/.test $(VENV)/.frameworks
	$(BIN)/pytest tests/frameworks

# Other implementations: rlmesh 0.1.0 from PyPI, Node.js, grpcurl and openpi's client.
test-peers: $(VENV)/.test $(VENV)/.openpi
	$(BIN)/pytest tests/peers

# A cluster of two nodes in a network namespace: needs `unshare`, `ip` and `ss`.
test-ray: $(VENV)/.test $(VENV)/.ray
	$(BIN)/pytest tests/ray

# The viewer and the report, in Chromium and tmux, which must be on the PATH.
test-screens: $(VENV)/.test $(VENV)/.screens
	$(BIN)/pytest tests/screens

# 1,000 schedules of faults, a call that holds the GIL for a minute, and leaks over each link.
soak: $(VENV)/.test
	CHAOS_SCHEDULES=1000 HOG_SECONDS=60 $(BIN)/pytest tests/runner/test_chaos.py tests/remote/test_faults.py --timeout 1800
	$(BIN)/pytest tests/soak
	RLMESH_SAME_HOST=off $(BIN)/pytest tests/soak

fuzz: $(VENV)/.test
	PYTHON=$(abspath $(BIN)/python) tests/fuzz/run

# Both ends of the ranges, and then an env at one end with a model at the other.
OLDEST_PYTHON ?= python3.10
NEWEST_PYTHON ?= python3.15
test-versions: test-oldest test-newest
	.venv-newest/bin/python tests/versions.py .venv-oldest/bin/python

test-oldest test-newest: test-%:
	$(if $(filter oldest,$*),$(OLDEST_PYTHON),$(NEWEST_PYTHON)) -m venv .venv-$*
	.venv-$*/bin/pip install --quiet 'pip>=25.1'
	.venv-$*/bin/pip install --quiet $(if $(filter oldest,$*),--constraint tests/oldest.txt) --group test .
	.venv-$*/bin/pytest $(QUICK)

# buf comes through Node.js.
lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BUF) lint proto
	$(BUF) format --diff --exit-code proto

format: $(VENV)/.lint
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
	$(BUF) format --write proto

proto: $(VENV)/.test
	$(BIN)/python -m grpc_tools.protoc -Iproto --include_imports -osrc/rlmesh/_remote/wire/schema.binpb \
		$(sort $(patsubst proto/%,%,$(shell find proto -name '*.proto')))

bench: $(VENV)/.sims $(VENV)/.test $(VENV)/.screens
	set -e; for name in steps features sizes network sessions scale watching failure_videos end_to_end/race; do $(BIN)/python benchmarks/$$name.py; done

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet 'pip>=25.1'

$(VENV)/.built: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

# Without its dependencies, as it pins NumPy 1.
$(VENV)/.openpi: | $(VENV)/.test
	$(BIN)/pip install --quiet --no-deps openpi-client
	touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.sims $(VENV)/.frameworks $(VENV)/.ray $(VENV)/.screens: $(VENV)/.%: pyproject.toml | $(VENV)/.built
	$(BIN)/pip install --quiet --group $*
	touch $@
