"""An equal number of candidate settings for each of the thesis's three agents, on the tuning seed."""

from functools import partial

from harness import LOGS, MAZE, THESIS_AGENTS, format_overrides, read_config_entry, run_jobs, train_agent

TUNING_SEED = 50

# For each env: agent steps, the first candidate, and the overrides of the others
SEARCHES = {
    "Acrobot-v1": (
        50_000,
        # The Zoo's settings, and the thesis's largest encoder and controller
        dict(encoder=dict(net_arch=[16, 32, 32], latent_dim=6), controller=[16, 16], frozen=True)
        | dict(learning_rate=3e-4, n_steps=256, batch_size=64, n_epochs=4),
        {
            "base": {},
            "lr 1e-3": dict(learning_rate=1e-3),
            "short rollouts": dict(learning_rate=1e-3, n_steps=64),
            "no controller": dict(learning_rate=1e-3, n_steps=64, controller=[]),
            "wide": dict(learning_rate=1e-3, n_steps=64, encoder=dict(net_arch=[128, 128], latent_dim=6), controller=[64, 64]),
            "lr 3e-3": dict(learning_rate=3e-3, n_steps=64),
        },
    ),
    MAZE: (
        300_000,
        dict(encoder=dict(conv_arch=[16, 32], net_arch=[], latent_dim=128), controller=[], frozen=False)
        | dict(learning_rate=1e-3, gamma=0.95, ent_coef=0.01),
        {
            "base": {},
            "lr 3e-4": dict(learning_rate=3e-4),
            "lr 3e-3": dict(learning_rate=3e-3),
            "gamma 0.8": dict(gamma=0.8),
            "entropy 0.05": dict(ent_coef=0.05),
            "thesis's encoder": dict(
                gamma=0.8, encoder=dict(conv_arch=[8, 16], net_arch=[256, 128], latent_dim=32), controller=[64, 64]
            ),
        },
    ),
}


def build_arguments(
    agent: str, env_id: str, encoder: dict | None, controller: list[int], frozen: bool, share_encoder: bool = True, **ppo
) -> list[str]:
    """:param share_encoder: whether the plain agent's actor and critic share an encoder"""
    if agent == "vanilla":
        extractor = (
            f"features_extractor_class=get_class_by_name('sb3_lwm.PlainExtractor'), features_extractor_kwargs={encoder}"
        )
        policy = f"dict(net_arch={controller}, share_features_extractor={share_encoder}, {extractor if encoder else ''})"
        return format_overrides(policy_kwargs=policy, **ppo)
    callbacks = read_config_entry(f"ppo_{agent}.yml", env_id)["callback"]
    callbacks[0]["sb3_lwm.PretrainCallback"].update(model_kwargs=encoder, frozen=frozen, cache_dir=str(LOGS / "world_models"))
    return format_overrides(policy_kwargs=f"dict(net_arch={controller})", callback=callbacks, **ppo)


def run_job(env_id: str, agent: str, name: str, n_steps: int, settings: dict) -> dict:
    options = ["-n", str(n_steps), *build_arguments(agent, env_id, **settings)]
    run = train_agent(f"study_tuning/{env_id}/{agent}/{name}", "ppo", env_id, f"ppo_{agent}.yml", TUNING_SEED, *options)
    returns = run.read_episodes()["r"]
    if env_id == MAZE:
        return {"level": run.read_attribute("maze_level"), "recent_return": round(returns.tail(2000).mean(), 3)}
    return {"mean_return": round(returns.mean(), 1)}


def get_candidates(env_id: str, agent: str) -> dict[str, dict]:
    """The shared candidates, plus one that is specific to the agent type."""
    _, base, shared = SEARCHES[env_id]
    if env_id == MAZE:
        specific = (
            {"unshared": shared["gamma 0.8"] | dict(share_encoder=False)},
            {"frozen": shared["thesis's encoder"] | dict(frozen=True)},
        )
    else:
        specific = {"no encoder": shared["wide"] | dict(encoder=None)}, {"fine-tuned": shared["wide"] | dict(frozen=False)}
    return {name: base | overridden for name, overridden in (shared | specific[agent != "vanilla"]).items()}


run_jobs(
    "study_tuning",
    {
        f"{env_id}/{agent}/{name}": partial(run_job, env_id, agent, name, n_steps, settings)
        for env_id, (n_steps, *_) in SEARCHES.items()
        for agent in THESIS_AGENTS
        for name, settings in get_candidates(env_id, agent).items()
    },
)
