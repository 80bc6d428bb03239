# make train AUG=srm [ALGO=drq] [TASK=walker-stand] [PRESET=quick] [SEED=0] [FRAMES=N] [RUN=dir] [ARGS='--model.discount=0.9']
BIN := .venv/bin
UV := .uv/bin/uv
READY := .venv/.installed
OWN_RESULTS := results/study results/analysis
OPTIONS := AUG ALGO EXTENSIONS ENCODER TASK PRESET SEED FRAMES RUN PLUGIN WANDB STUDY RUNS ARGS PYTHON

# Reject unknown options, which would otherwise be ignored. Names with _ are environment variables.
GIVEN := $(foreach name,$(.VARIABLES),$(if $(filter command,$(origin $(name))),$(if $(findstring _,$(name)),,$(name))))
ifneq ($(filter-out $(OPTIONS),$(GIVEN)),)
$(error unknown option $(filter-out $(OPTIONS),$(GIVEN)); the options are $(OPTIONS))
endif

unexport $(OPTIONS)

# $(call flag,aug,AUG) is --aug='...' if AUG is set, quoted so that the shell does not expand it.
quoted = '$(subst ','\'',$(value $1))'
flag = $(if $(value $2),--$1=$(call quoted,$2))
NAMES = $(call flag,aug,AUG) $(call flag,algo,ALGO) $(call flag,task,TASK) $(call flag,preset,PRESET) \
	$(call flag,extensions,EXTENSIONS) $(call flag,encoder,ENCODER) $(call flag,plugin,PLUGIN) $(call flag,seed,SEED)

.PHONY: help list install train sweep report preview test pytest test-slow gpu-check lint bench lock

help:
	@echo "make train AUG=srm   train; also ALGO, EXTENSIONS, ENCODER, TASK, PRESET, SEED, FRAMES, RUN, PLUGIN, WANDB and ARGS"
	@echo "make list            list the algorithms, augmentations, encoders, tasks, modes, presets and studies"
	@echo "make sweep STUDY=srm-figure5   run a study, or a grid: make sweep AUG=none,srm SEED=0-4"
	@echo "make report          compare the runs in runs/, or in RUNS; rebuild the docs' results"
	@echo "make preview AUG=srm plot frames before and after an augmentation"
	@echo "make test            lint, type-check and run the quick tests"
	@echo "make test-slow       run the slow tests: learning, interruptions and installation"
	@echo "make gpu-check       run the GPU tests and benchmarks, and print one table"
	@echo "make bench           time the updates, and write runs/bench.csv"

install: $(READY)

$(UV):
	python3 -m venv .uv
	.uv/bin/pip install --quiet uv

# uv finds the Python that .python-version specifies, or downloads it. An environment on an older Python is replaced.
$(READY): pyproject.toml requirements.lock .python-version | $(UV)
	@$(BIN)/python -c 'import sys; sys.exit(sys.version_info < (3, 14))' 2>/dev/null \
		|| $(UV) venv --clear --seed $(call flag,python,PYTHON) .venv
	$(UV) pip install --python .venv --compile-bytecode --constraints requirements.lock --editable '.[dev]'
	$(BIN)/python -m lit_srm.envs.dmc.renderer
	@touch $@

train: $(READY)
	@$(BIN)/lit-srm fit $(NAMES) $(call flag,frames,FRAMES) $(call flag,run,RUN) $(call flag,wandb,WANDB) $(value ARGS)

list: $(READY)
	@$(BIN)/lit-srm list $(call flag,plugin,PLUGIN) $(value ARGS)

sweep: $(READY)
	@$(BIN)/lit-srm sweep $(if $(value STUDY),$(call quoted,STUDY)) $(NAMES) $(call flag,frames,FRAMES) \
		$(call flag,wandb,WANDB) $(value ARGS)

report: $(READY)
	@$(BIN)/lit-srm report $(or $(value RUNS),$(if $(wildcard runs/*/*/*/*/run.json),runs,$(OWN_RESULTS))) $(value ARGS)
	@$(if $(value RUNS),,$(BIN)/python -m tools.publish)

preview: $(READY)
	@$(BIN)/lit-srm preview $(NAMES) $(value ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

# mypy uses one core for a minute, so it runs concurrently with the tests.
test: $(READY)
	@$(MAKE) --no-print-directory --jobs=2 lint pytest

pytest: $(READY)
	$(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal $(value ARGS)

test-slow: $(READY)
	$(BIN)/pytest -m slow $(value ARGS)

gpu-check: $(READY)
	@$(BIN)/python -m tools.gpu_check $(value ARGS)

bench: $(READY)
	@$(BIN)/python -m tools.bench $(value ARGS)

lock: | $(UV)
	$(UV) pip compile --quiet --upgrade --extra dev --no-annotate --custom-compile-command 'make lock' \
		--python $(file <.python-version) --output-file requirements.lock pyproject.toml
