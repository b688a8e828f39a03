"""Env steps, pretraining included, until the last 20 training episodes of Acrobot average -100."""

from functools import partial

from harness import run_jobs, summarize_learning, train_agent

CONFIGS = {"zoo": (None, "-n", "150000"), "ppo": ("ppo.yml",)}


def run_job(name: str, seed: int) -> dict:
    config, *arguments = CONFIGS[name]
    return summarize_learning(
        train_agent(f"acrobot/{name}", "ppo", "Acrobot-v1", config, seed, *arguments), window=20, threshold=-100
    )


run_jobs("acrobot", {f"{name}/{seed}": partial(run_job, name, seed) for seed in range(200, 400, 20) for name in CONFIGS})
