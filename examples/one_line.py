"""Pretrain a world model and train PPO on its frozen encoder, with one callback."""

from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_lwm import PretrainCallback

agent = PPO("MlpPolicy", make_vec_env("CartPole-v1", 8), n_steps=128, batch_size=256, learning_rate=1e-3, seed=0)
agent.learn(20_000, callback=PretrainCallback(objective="contrastive", n_steps=5000, n_updates=500))
agent.save("agent")

mean_return, _ = evaluate_policy(PPO.load("agent"), make_vec_env("CartPole-v1", 10, seed=1))
print(f"Mean return: {mean_return:.0f}")
