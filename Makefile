PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test test-long check bench bench-gpu

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	@$(BIN)/lmkiln demo

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2

# What would take .ci/run over 15 minutes. Run it before a release, and after a change to the flows or the services.
test-long: $(INSTALLED)
	$(BIN)/pytest -m long --numprocesses 2
	.ci/wheel

# Rewrites the figures of docs/performance.md. ONLY=PATTERN picks some of its commands.
bench: $(INSTALLED)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	$(BIN)/python benchmarks/page.py '$(ONLY)'

# It installs nothing, so that it runs offline. WITH='...' passes arguments, such as --tiny.
bench-gpu:
	$(BIN)/python benchmarks/gpu.py $(WITH)

check: $(INSTALLED) build/typing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=build/typing $(BIN)/lint-imports

# The checkers need the package as it installs: flows/, tasks/ and deployments/ inside lmkiln/.
.PHONY: build/typing
build/typing:
	@rm -rf $@ && mkdir -p $@/lmkiln
	@cp -Rp src/lmkiln/. flows tasks deployments $@/lmkiln/
