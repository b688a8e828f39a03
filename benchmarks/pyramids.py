"""Success on Pyramids with and without ICM at equal budgets, and of ppo_explore.yml. A return is 1 on success, else 0."""

from functools import partial

from harness import TRAINING_SEEDS, format_overrides, run_jobs, summarize_learning, train_agent

THRESHOLDS = {"ppo": 0.9, "a2c": 0.8, "qrdqn": 0.8}
# A2C's config was tuned on the first seed
SEEDS = {"ppo": TRAINING_SEEDS[:3], "a2c": TRAINING_SEEDS[1:4], "qrdqn": TRAINING_SEEDS[:3]}
AGENTS = {"icm": [], "plain": format_overrides(callback=[])}


def run_job(algo: str, agent: str, seed: int) -> dict:
    config = "ppo_explore.yml" if agent == "explore" else f"{algo}_icm.yml"
    run = train_agent(f"pyramids/{algo}/{agent}", algo, "LwmPyramids-v0", config, seed, *AGENTS.get(agent, []))
    return summarize_learning(run, window=200, threshold=THRESHOLDS[algo])


jobs = [(algo, agent, SEEDS[algo][index]) for index in range(3) for algo in THRESHOLDS for agent in AGENTS]
jobs += [("ppo", "explore", seed) for seed in SEEDS["ppo"]]
run_jobs("pyramids", {"/".join(map(str, job)): partial(run_job, *job) for job in jobs})
