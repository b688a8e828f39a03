# The thesis's plain agent: trained end to end by PPO alone.
# The Acrobot and maze entries are the best of the candidates in benchmarks/study_tuning.py, at the budgets of docs/study.md.

# With an encoder that actor and critic share, the return rarely rises above -500
Acrobot-v1:
  normalize: true
  n_envs: 16
  n_timesteps: 70000
  policy: MlpPolicy
  n_steps: 64
  learning_rate: 0.001
  gae_lambda: 0.94
  n_epochs: 4

LwmMaze-16x16-v0: &maze
  monitor_kwargs: dict(info_keywords=('level',))
  vec_env_wrapper: sb3_lwm.envs.native_vec_env
  callback: sb3_lwm.envs.MazeCurriculum
  n_envs: 32
  n_timesteps: 500000
  policy: MlpPolicy
  policy_kwargs: >-
    dict(features_extractor_class=get_class_by_name('sb3_lwm.PlainExtractor'),
    features_extractor_kwargs=dict(conv_arch=[16, 32], net_arch=[], latent_dim=128), net_arch=[])
  n_steps: 64
  batch_size: 256
  n_epochs: 4
  gamma: 0.8
  gae_lambda: 0.9
  learning_rate: 0.001
  ent_coef: 0.01

LwmMaze-8x8-v0: *maze
LwmMaze-28x28-v0: *maze

# The Zoo's config
atari:
  env_wrapper: sb3_lwm.envs.wrap_atari
  frame_stack: 4
  n_envs: 8
  n_timesteps: 10000000
  policy: CnnPolicy
  n_steps: 128
  n_epochs: 4
  batch_size: 256
  learning_rate: lin_2.5e-4
  clip_range: lin_0.1
  ent_coef: 0.01

# The budget of docs/study.md. The Zoo's PPO settings, without their decay and with the gamma and lambda of ppo.yml.
PongNoFrameskip-v4:
  vec_env_wrapper: sb3_lwm.envs.native_vec_env
  n_envs: 8
  n_timesteps: 500000
  policy: MlpPolicy
  policy_kwargs: >-
    dict(features_extractor_class=get_class_by_name('sb3_lwm.PlainExtractor'), net_arch=[256], activation_fn=nn.ReLU)
  n_steps: 128
  n_epochs: 4
  batch_size: 256
  gamma: 0.96
  gae_lambda: 0.9
  learning_rate: 0.00025
  clip_range: 0.1
  ent_coef: 0.01
