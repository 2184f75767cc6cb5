PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
DEMO := runs/demo
OLDEST := build/oldest

.PHONY: install test lint demo check-install check-bounds

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[test,lint]'
	touch $@

test: install
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check-install:
	PYTHON=$(PYTHON) tests/install.sh

# Every dependency at its lower bound. torch stays as pinned, since another build is gigabytes.
$(OLDEST)/installed: pyproject.toml constraints.txt
	rm -rf $(OLDEST)
	$(PYTHON) -m venv $(OLDEST)
	$(PYTHON) -c 'import tomllib; p = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
	    print(*p["dependencies"], *p["optional-dependencies"]["test"], sep="\n")' \
	    | sed -e '/^torch>=/d' -e 's/>=/==/' >$(OLDEST)/requirements.txt
	grep '^torch==' constraints.txt >>$(OLDEST)/requirements.txt
	$(OLDEST)/bin/python -m pip install --quiet --no-compile --requirement $(OLDEST)/requirements.txt
	touch $@

check-bounds: $(OLDEST)/installed
	NUMBA_CACHE_DIR=$(OLDEST)/kernel $(OLDEST)/bin/python -m pytest --disable-warnings \
	    tests/datamodules tests/solvers/test_ode.py \
	    tests/lightning_modules/test_exporting.py -k 'not test_a_pde_lists'

# $(call demo,name,options) fits in a fresh folder, then tests.
define demo
	$(BIN)/fieldfit fit $(2) --trainer.default_root_dir $(DEMO)/$(1)
	$(BIN)/fieldfit test --output $(DEMO)/$(1)/metrics.json \
	    --ckpt_path $(DEMO)/$(1)/lightning_logs/version_0/checkpoints/best.ckpt
endef

demo: install
	rm -rf $(DEMO)
	$(call demo,fnode,--config fnode/cubic2d --data.samples 51)
	$(call demo,fde,--config fde/ro --model.field mlp)
	@echo
	@echo "The results are in $(DEMO). To see the curves and figures: $(BIN)/tensorboard --logdir $(DEMO)"
