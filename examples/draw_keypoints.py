"""Pretrain on random-policy data from an Atari game, and plot the keypoints: python draw_keypoints.py [ENV_ID]"""

import sys

import numpy as np
import torch as th
from stable_baselines3.common.env_util import make_vec_env

from sb3_lwm import collect_transitions, pretrain
from sb3_lwm.analysis.pictures import keypoints
from sb3_lwm.envs import native_vec_env

env_id = sys.argv[1] if len(sys.argv) > 1 else "PongNoFrameskip-v4"
data = collect_transitions(native_vec_env(make_vec_env(f"ale_py:{env_id}", 4), n_stack=3), n_steps=8000, seed=0)
model = pretrain(data, objective="keypoints", seed=0, device="cpu")

observations = data.observations(data.sources[np.arange(314, 332, 3)])
keypoints(model, observations).savefig("keypoints.png")
presence, _ = model.encoder.network.keypoints(model.encoder.scale(th.as_tensor(observations)))
print(f"Wrote keypoints.png. Sprites tracked: {int((presence > 0).any(dim=0)[-1].sum())}")
