# Each target first sets up what it needs in the virtual environment $(VENV).
# It has this version of Python, unless PYTHON names an interpreter.
PYTHON_VERSION ?= $(shell cat .python-version)
PYTHON ?=
VENV ?= .venv
BIN := $(VENV)/bin
# The command that installs packages. Further arguments for it, and for what the target runs.
INSTALL ?= $(BIN)/python -m pip install
PIP_ARGS ?=
ARGS ?=

.PHONY: demo lesson tutorial tunix test test-core test-device test-runs test-tunix test-maxtext lint \
	notebooks bench bench-tpu bench-tunix survey survey-keras check-vit docs

demo: $(VENV)/.has-examples
	$(BIN)/python -m optax_discriminative.examples.finetune_vit \
		--out runs/demo-$$(date +%Y%m%d-%H%M%S) $(ARGS)

lesson: $(VENV)/.has-examples
	$(BIN)/python examples/lesson.py

tutorial: $(VENV)/.has-examples
	$(BIN)/python -m tests.manual docs/tutorial.md

tunix: $(VENV)-tunix/.has-tunix
	$(VENV)-tunix/bin/python examples/tunix_finetune.py $(ARGS)

# XLA maps fresh memory all the time, which takes fewer page faults in huge pages.
PYTEST := GLIBC_TUNABLES=glibc.malloc.hugetlb=1 \
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

test: $(VENV)/.has-test
	$(PYTEST) -m "not end_to_end" $(ARGS)

# The tests that need neither Grain nor Keras, and so also run on Python 3.15.
CORE_TESTS := tests/{depth,devices,lr_search,migration,optimizers,release,reporting} \
	tests/{skip_frozen,transforms,tree} \
	tests/test_{composing,containers,conventions,inherited_stacks,defaults,nested_scans}.py \
	tests/test_{nnx_objects,scanned,with_optax}.py
test-core: SHELL := bash
test-core: $(VENV)/.has-test-core
	$(PYTEST) $(CORE_TESTS) $(ARGS)

# One process on JAX's default device, without the settings that make the other tests quick.
test-device: $(VENV)/.has-test-core
	$(BIN)/python -m pytest -q --noconftest tests/on_device/test_on_device.py $(ARGS)

test-runs: $(VENV)/.has-test
	$(PYTEST) -m end_to_end $(ARGS)

# The plugin imports JAX before the tests can choose its platform.
test-tunix: $(VENV)-tunix/.has-tunix
	JAX_PLATFORMS=cpu $(VENV)-tunix/bin/python -m pytest -q -p tests.quick_compiles \
		tests/trainers/test_tunix.py $(ARGS)

test-maxtext: $(VENV)-maxtext/.has-maxtext
	$(VENV)-maxtext/bin/python -m pytest -q tests/trainers/test_maxtext.py $(ARGS)

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

NOTEBOOKS ?= notebooks/*.ipynb
notebooks: $(VENV)/.has-dev
	PATH="$(abspath $(BIN)):$$PATH" jupyter execute --timeout=900 $(ARGS) $(NOTEBOOKS)

bench: $(VENV)/.has-examples $(VENV)/.has-keras
	$(BIN)/python -m benchmarks.speed $(ARGS)
	$(BIN)/python -m benchmarks.compiling
	$(BIN)/python -m benchmarks.freezing
	$(BIN)/python -m benchmarks.skipping
	$(BIN)/python -m benchmarks.labelling
	$(BIN)/python -m benchmarks.describing
	$(BIN)/python -m benchmarks.pipeline
	$(BIN)/python -m benchmarks.keras_fit

bench-tpu: $(VENV)-tpu/.has-tpu
	$(VENV)-tpu/bin/python -m benchmarks.tpu $(ARGS)

bench-tunix: $(VENV)-tunix/.has-tunix
	$(VENV)-tunix/bin/python -m benchmarks.tunix_run $(ARGS)

survey: $(VENV)-survey/.has-survey
	$(VENV)-survey/bin/python -m benchmarks.survey $(ARGS)

survey-keras: $(VENV)-hub/.has-keras-hub
	$(VENV)-hub/bin/python -m benchmarks.keras_survey

check-vit: $(VENV)-survey/.has-survey
	$(VENV)-survey/bin/python -m scripts.check_vit

docs: $(VENV)/.has-docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs . build/site
	@echo "The manual is at build/site/index.html"

# Installs into the environment that holds the target.
INSTALL_BESIDE = VIRTUAL_ENV=$(@D) $(subst $(BIN),$(@D)/bin,$(INSTALL)) --quiet

# libtpu has an environment of its own, where no other command can start it by accident.
$(VENV)-tpu/.has-tpu: pyproject.toml
	$(MAKE) $@ VENV=$(VENV)-tpu

$(VENV)-survey/.has-survey: pyproject.toml
	$(MAKE) $@ VENV=$(VENV)-survey

# keras-hub's own list of dependencies brings TensorFlow, so it is installed without.
$(VENV)-hub/.has-keras-hub: pyproject.toml
	$(MAKE) $(@D)/.has-survey-keras VENV=$(@D)
	$(INSTALL_BESIDE) --no-deps keras-hub==0.34.1
	touch $@

# Tunix needs its own JAX.
$(VENV)-tunix/.has-tunix: pyproject.toml
	$(MAKE) $@ VENV=$(VENV)-tunix

# MaxText's own list of dependencies brings libtpu and cloud clients, so it is installed without.
$(VENV)-maxtext/.has-maxtext: pyproject.toml tests/trainers/maxtext.txt
	scripts/create_venv.sh $(PYTHON_VERSION) $(@D) $(PYTHON)
	$(INSTALL_BESIDE) --editable . -r tests/trainers/maxtext.txt
	$(INSTALL_BESIDE) --no-deps maxtext==0.2.8
	touch $@

INCLUDED_IN_test := examples keras test-core
INCLUDED_IN_dev := examples keras test-core test docs
$(VENV)/.has-%: pyproject.toml .python-version
	scripts/create_venv.sh $(PYTHON_VERSION) $(VENV) $(PYTHON)
	VIRTUAL_ENV=$(VENV) $(INSTALL) --quiet --editable ".[$*]" $(PIP_ARGS)
	touch $@ $(addprefix $(VENV)/.has-,$(INCLUDED_IN_$*))
