# Hard exploration. All MiniGrid tasks share one bonus setting: new_values rewards values that few episodes contained, and
# first_visit rewards episodic novelty. Both are centered, so delaying termination yields no intrinsic reward.

MiniGrid-KeyCorridorS3R3-v0: &minigrid
  env_wrapper: sb3_lwm.envs.MiniGridSymbols
  callback:
    - sb3_lwm.CuriosityCallback:
        bonus: [new_values, first_visit]
        bonus_kwargs: {ignore_noise: true}
        combine: sum
        scale: lin_0.006
        batch_size: 2048
  n_envs: 16
  n_timesteps: 400000
  policy: MlpPolicy
  policy_kwargs: >-
    dict(features_extractor_class=get_class_by_name('sb3_lwm.StandardizingExtractor'),
    net_arch=[128, 64], activation_fn=nn.ReLU, optimizer_kwargs=dict(eps=1e-5, fused=True))
  n_steps: 64
  batch_size: 256
  n_epochs: 6
  gamma: 0.97
  gae_lambda: 0.8
  learning_rate: 0.001
  ent_coef: 0.01

MiniGrid-MultiRoom-N4-S5-v0: &small_minigrid
  <<: *minigrid
  n_timesteps: 150000

MiniGrid-LavaCrossingS9N1-v0: *small_minigrid

MiniGrid-KeyCorridorS6R3-v0: &large_minigrid
  <<: *minigrid
  n_timesteps: 3000000

MiniGrid-LockedRoom-v0: *large_minigrid

MiniGrid-DoorKey-8x8-v0:
  <<: *minigrid
  n_timesteps: 120000

MiniGrid-ObstructedMaze-2Dlh-v0:
  <<: *minigrid
  n_envs: 32
  n_timesteps: 3000000
  batch_size: 512

LwmPyramids-v0:
  vec_env_wrapper: sb3_lwm.envs.native_vec_env
  callback:
    - sb3_lwm.CuriosityCallback:
        bonus: e3b
        batch_size: 1024
        model_kwargs: {latent_dim: 32, net_arch: [128], transition_arch: [128]}
  normalize: {norm_obs: false, norm_reward: true}
  n_envs: 64
  n_timesteps: 600000
  policy: MlpPolicy
  policy_kwargs: dict(net_arch=[128, 128], activation_fn=nn.ReLU)
  n_steps: 32
  batch_size: 256
  n_epochs: 4
  gae_lambda: 0.9
  learning_rate: lin_1.5e-3
  ent_coef: 0.01

# Episodic times lifelong novelty, both on the latents of the pretrained model
atari:
  vec_env_wrapper:
    - sb3_lwm.envs.native_vec_env: {n_stack: 3, screen_size: 42}
  callback:
    - sb3_lwm.PretrainCallback:
        objective: contrastive
        objective_kwargs: {loss: infonce}
        model_kwargs: {encoder: motion, latent_dim: 128}
        n_steps: 8000
        n_updates: 300
        batch_size: 64
        frozen: false
    - sb3_lwm.CuriosityCallback: {bonus: [e3b, disagreement], world_model: true}
  n_envs: 32
  n_timesteps: 2500000
  policy: MlpPolicy
  policy_kwargs: dict(net_arch=[])
  n_steps: 128
  batch_size: 256
  n_epochs: 2
  learning_rate: 0.0005
  ent_coef: 0.005

# An elliptical bonus, because real-valued states are never visited twice
default:
  callback:
    - sb3_lwm.CuriosityCallback: {bonus: e3b, scale: 0.002}
  normalize: true
  n_envs: 16
  n_timesteps: 1000000
  policy: MlpPolicy
  n_steps: 128
  batch_size: 256
  n_epochs: 4
  ent_coef: 0.01
