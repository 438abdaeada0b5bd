BIN := .venv/bin
INSTALLED := .venv/.installed

# As workers do, which spares the tests that run in pytest's own process many page faults.
KEEP_FREED_MEMORY := MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_TRIM_THRESHOLD_=268435456

.PHONY: install demo test test-all lint bench

install: $(INSTALLED)

$(INSTALLED): pyproject.toml scripts/install
	scripts/install .venv
	touch $@

demo: $(INSTALLED)
	$(BIN)/fieldcut select

PYTEST := OMP_NUM_THREADS=1 $(KEEP_FREED_MEMORY) $(BIN)/pytest --numprocesses=2 --dist=loadfile

test: $(INSTALLED)
	$(PYTEST) -m "not slow"

test-all: $(INSTALLED)
	$(PYTEST)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

PEERS := .venv/peers

$(PEERS)/.installed: benchmarks/speed/peers/requirements.txt | $(INSTALLED)
	$(BIN)/python -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet --requirement $<
	touch $@

bench: $(PEERS)/.installed
	FIELDCUT_PEERS=$(PEERS) $(BIN)/python -m benchmarks.speed $(JOBS)
