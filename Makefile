PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --no-compile

# Many short-lived actors import the same libraries, so they must be able to keep the bytecode.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test test-all tests interpreted-tests kernels demo lint setup simulate pins

test:
	$(MAKE) -j3 lint kernels .tools/bin/minio
	$(MAKE) -j2 tests interpreted-tests

# With the slow tests too. It takes about twice as long.
test-all:
	$(MAKE) test ARGS="-m 'not gpu'"

tests: setup
	$(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

# The GPU's path with no card. Triton chooses its interpreter when it is imported, so this needs a process of its own.
interpreted-tests: setup
	TRITON_INTERPRET=1 $(BIN)/pytest -q -p no:cacheprovider tests/gpu $(ARGS)

kernels: setup
	$(BIN)/python -c "from rayresume.kernels.threads import warm_up; warm_up()"

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: setup
	$(BIN)/python examples/survive_a_kill.py

simulate: setup
	$(BIN)/python -m tests.simulation 10000

setup: .venv/installed

.venv/installed: pyproject.toml requirements-dev.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@# pip uses one core, so two take half the pins each. The third adds what torch's build needs, and reports any failure.
	for half in 0 1; do awk "NR % 2 == $$half" requirements-dev.txt | $(INSTALL) --no-deps -r /dev/stdin & done; wait
	$(INSTALL) -r requirements-dev.txt -e ".[serve]"
	touch $@

# A real S3 server for the tests. Without one they are skipped, or in CI they fail.
.tools/bin/minio:
	@if command -v minio >/dev/null; then :; \
	elif conda=$$(command -v micromamba || command -v mamba || command -v conda); then \
		"$$conda" create --quiet --yes --prefix "$(CURDIR)/.tools" --override-channels --channel conda-forge minio-server; \
	else echo "No minio, and no micromamba, mamba or conda to install it with: the S3 tests can't run."; fi

# Pin what is installed, but for what torch's build decides.
pins:
	$(BIN)/pip freeze --all --exclude-editable | sed 's/+cpu$$//' \
		| grep -viE '^(nvidia-|cuda-|(pip|triton)==)' > requirements-dev.txt
	echo 'triton<3.10; sys_platform == "linux"' >> requirements-dev.txt
