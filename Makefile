PYTHON ?= python3
BIN := .venv/bin

.PHONY: test demo lint setup simulate pins

test: lint .tools/bin/minio
	$(BIN)/python -m compileall -q rayresume  # for the many actors to come, as are the kernels
	$(BIN)/python -c "from rayresume.kernels.threads import warm_up; warm_up()"
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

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
	$(BIN)/pip install --quiet -r requirements-dev.txt -e ".[serve]"
	touch $@

# A real S3 server for the tests. Without one they are skipped, or in CI they fail.
.tools/bin/minio:
	@if command -v minio >/dev/null; then :; \
	elif conda=$$(command -v micromamba || command -v mamba || command -v conda); then \
		"$$conda" create --quiet --yes --prefix "$(CURDIR)/.tools" --override-channels --channel conda-forge minio-server; \
	else echo "No minio, and no micromamba, mamba or conda to install it with: the S3 tests can't run."; fi

# Pin what is installed, but for what torch's build decides, and the peers that only the benchmarks use.
pins:
	$(BIN)/pip freeze --all --exclude-editable | sed 's/+cpu$$//' \
		| grep -viE '^(nvidia-|cuda-|(pip|triton|ctranslate2|gguf)==)' > requirements-dev.txt
	echo 'triton<3.10; sys_platform == "linux"' >> requirements-dev.txt
