"""The `atari` entries of qrdqn.yml and ppo.yml, pretraining counted. A score is the mean of ten whole, unclipped games."""

from functools import partial

import numpy as np
from harness import (
    PONG,
    TRAINING_SEEDS,
    downsample_curve,
    evaluate_run,
    format_overrides,
    read_config_entry,
    run_jobs,
    train_agent,
)

GAMES = ("Breakout", "Qbert", "Seaquest", "MsPacman", "RoadRunner", "Enduro")
ENTRY = read_config_entry("qrdqn.yml", "atari")
((CALLBACK, OPTIONS),) = ENTRY["callback"][0].items()
CHECKPOINT_STEP, PONG_STEPS, N_GAMES = 100_000, 120_000, 10
# Changes to PretrainCallback's options, which show what the world model's loss adds
ABLATIONS = {
    "shipped": {},
    "no model updates": {"model_updates": 0},
    "no model loss": {"model_updates": 0, "n_updates": 1},
}


def run_job(algo: str, env_id: str, seed: int, *arguments: str, name: str = "full") -> dict:
    if algo == "qrdqn":
        # The Zoo counts from the end of pretraining
        arguments = "--save-freq", str(CHECKPOINT_STEP - OPTIONS["n_steps"]), *arguments
    run = train_agent(f"atari_games/{algo}/{env_id}/{name}", algo, env_id, f"{algo}.yml", seed, *arguments)
    returns = evaluate_run(run, N_GAMES, seed, deterministic=False)
    result = {"score": round(np.mean(returns), 1), "sd": round(np.std(returns, ddof=1), 1), "seconds": round(run.seconds)}
    if algo == "qrdqn":
        checkpoint = run.directory / f"rl_model_{CHECKPOINT_STEP}_steps.zip"
        result["score_at_100k"] = round(np.mean(evaluate_run(run, N_GAMES, seed, deterministic=False, path=checkpoint)), 1)
    return result | {"curve": downsample_curve(run.read_episodes()["r"].rolling(10).mean(), 15)}


def run_ablation(name: str, seed: int) -> dict:
    overrides = format_overrides(callback=[{CALLBACK: OPTIONS | ABLATIONS[name]}])
    return run_job("qrdqn", PONG, seed, "-n", str(PONG_STEPS), *overrides, name=name)


jobs = {
    f"{algo}/{env_id}/{seed}": partial(run_job, algo, env_id, seed)
    for seed in TRAINING_SEEDS[:2]
    for algo in ("qrdqn", "ppo")
    for env_id in (*(f"{game}NoFrameskip-v4" for game in GAMES), "ALE/Pong-v5")
}
jobs |= {f"ablation/{name}/{seed}": partial(run_ablation, name, seed) for seed in TRAINING_SEEDS for name in ABLATIONS}
run_jobs("atari_games", jobs)
