# The thesis's contrastive agent: PPO on an encoder that was trained to predict its own next latent. Data is collected with seed 42.
# The Acrobot and maze entries are the best of the candidates in benchmarks/study_tuning.py. With pretraining's steps,
# their budgets are those of docs/study.md.

Acrobot-v1:
  callback:
    - sb3_lwm.PretrainCallback: {objective: contrastive, n_steps: 10000, seed: 42, model_kwargs: {latent_dim: 6}}
  normalize: {norm_obs: false, norm_reward: true}
  n_envs: 16
  n_timesteps: 60000
  policy: MlpPolicy
  n_steps: 64
  learning_rate: 0.001
  gae_lambda: 0.94
  n_epochs: 4

# Fine-tuned, unlike in the thesis: with a new map per episode, an agent with a frozen encoder stays at level 1
LwmMaze-16x16-v0: &maze
  monitor_kwargs: dict(info_keywords=('level',))
  vec_env_wrapper: sb3_lwm.envs.native_vec_env
  callback:
    - sb3_lwm.PretrainCallback:
        objective: contrastive
        n_steps: 50000
        seed: 42
        n_updates: 2000
        frozen: false
        model_kwargs: {latent_dim: 128, conv_arch: [16, 32], net_arch: []}
    - sb3_lwm.envs.MazeCurriculum
  n_envs: 32
  n_timesteps: 400000
  policy: MlpPolicy
  policy_kwargs: dict(net_arch=[])
  n_steps: 64
  batch_size: 256
  n_epochs: 4
  gamma: 0.95
  gae_lambda: 0.9
  learning_rate: 0.001
  ent_coef: 0.01

LwmMaze-8x8-v0: *maze
LwmMaze-28x28-v0: *maze

# The Zoo's PPO settings. As in the thesis, the encoder is fine-tuned.
atari:
  env_wrapper: sb3_lwm.envs.wrap_atari
  frame_stack: 4
  callback:
    - sb3_lwm.PretrainCallback: {objective: contrastive, n_steps: 50000, seed: 42, frozen: false}
  n_envs: 8
  n_timesteps: 10000000
  policy: CnnPolicy
  policy_kwargs: dict(net_arch=[256], activation_fn=nn.ReLU)
  n_steps: 128
  n_epochs: 4
  batch_size: 256
  learning_rate: lin_2.5e-4
  clip_range: lin_0.1
  ent_coef: 0.01

# The budget of docs/study.md, with the PPO settings of ppo_vanilla.yml
PongNoFrameskip-v4:
  vec_env_wrapper: sb3_lwm.envs.native_vec_env
  callback:
    - sb3_lwm.PretrainCallback: {objective: contrastive, n_steps: 50000, seed: 42, frozen: false}
  n_envs: 8
  n_timesteps: 450000
  policy: MlpPolicy
  policy_kwargs: dict(net_arch=[256], activation_fn=nn.ReLU)
  n_steps: 128
  n_epochs: 4
  batch_size: 256
  gamma: 0.96
  gae_lambda: 0.9
  learning_rate: 0.00025
  clip_range: 0.1
  ent_coef: 0.01
