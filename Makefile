PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
PENDULUM := --algo ppo --env Pendulum-v1 --seed 0 --num-threads 1 --eval-episodes 10 --n-eval-envs 10 --verbose 0
MAZE := --algo ppo --env LwmMaze-16x16-v0 --gym-packages sb3_lwm

.PHONY: demo maze-demo test lint docs wheel-check

.venv/pyvenv.cfg: .python-version
	$(PYTHON) -m venv --clear .venv

.venv/installed: pyproject.toml .venv/pyvenv.cfg
	$(BIN)/pip install --quiet --upgrade pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: .venv/installed
	$(BIN)/python -m rl_zoo3.train $(PENDULUM) -n 2000 --eval-freq 200 -f logs/demo/imagination --conf-file hyperparams/ppo_imagination.yml
	$(BIN)/python -m rl_zoo3.train $(PENDULUM) -n 40000 --eval-freq 2000 -f logs/demo/plain
	$(BIN)/python examples/plot_evaluations.py logs/demo logs/demo/curves.png

maze-demo: .venv/installed
	$(BIN)/python -m rl_zoo3.train $(MAZE) --conf-file hyperparams/ppo.yml --log-folder logs/demo --log-interval 10
	$(BIN)/python examples/draw_maze_paths.py logs/demo logs/demo/paths.png

test: .venv/installed
	$(BIN)/pytest --numprocesses 2

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

docs: .venv/installed
	$(BIN)/sphinx-build --quiet --fail-on-warning docs build/docs

wheel-check: .venv/installed
	bash .ci/check_wheel $(CURDIR)/$(BIN)
