"""Env steps, pretraining included, at which each maze agent enters each level of the curriculum."""

from functools import partial

from harness import MAZE_RUNS, find_level_steps, run_jobs, train_on_maze


def run_job(config: str, seed: int) -> dict:
    run = train_on_maze(config, seed)
    levels = run.read_episodes()["level"]
    entry_steps = find_level_steps(levels)
    return {
        "level": len(entry_steps),
        "entered_at": entry_steps,
        "steps": int(levels.index[-1]),
        "seconds": round(run.seconds),
    }


run_jobs("maze", {f"{config}/{seed}": partial(run_job, config, seed) for config, seed in MAZE_RUNS})
