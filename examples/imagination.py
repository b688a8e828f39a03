"""Train PPO inside a world model, collect real transitions with its policy, refit, and repeat."""

from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_lwm import ImaginationVecEnv, WorldModel, collect_transitions, pretrain, to_real_agent

PPO_KWARGS = dict(
    learning_rate=lambda progress_remaining: 1e-3 * progress_remaining,
    n_steps=32,
    batch_size=512,
    n_epochs=4,
    gae_lambda=0.94,
    ent_coef=0.01,
)


def learn_in_imagination(env_id: str, gamma: float, n_rounds: int, seed: int) -> tuple[PPO, WorldModel]:
    """:return: the agent, and the model, whose summary has the total number of real env steps"""
    venv = make_vec_env(env_id, 8)
    data = collect_transitions(venv, 10_000, repeat_probability=0.8, seed=seed)
    model = agent = None
    for round_index in range(n_rounds):
        if agent is not None:
            data += collect_transitions(venv, 4000, policy=agent, seed=seed + 1000 * round_index)
        model = pretrain(data, "predictive", n_updates=2000, start_from=model, seed=seed)
        # A short horizon prevents the policy from exploiting compounding model error
        imagination_env = VecNormalize(ImaginationVecEnv(model, data, n_envs=128, horizon=20), norm_obs=False, gamma=gamma)
        latent_agent = PPO("MlpPolicy", imagination_env, gamma=gamma, seed=seed, **PPO_KWARGS)
        agent = to_real_agent(latent_agent.learn(400_000), model)
    return agent, model


if __name__ == "__main__":
    agent, model = learn_in_imagination("Acrobot-v1", gamma=0.99, n_rounds=1, seed=0)
    mean_return, _ = evaluate_policy(agent, make_vec_env("Acrobot-v1", 20, seed=1), 20)
    print(f"Mean return after {model.summary['env_steps']:,} real steps: {mean_return:.0f}")
