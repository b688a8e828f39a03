# QR-DQN on a pretrained encoder that the agent fine-tunes. Pretraining's steps count toward n_timesteps.

atari:
  vec_env_wrapper:
    - sb3_lwm.envs.native_vec_env: {n_stack: 3, screen_size: 42}
  callback:
    - sb3_lwm.PretrainCallback:
        objective: contrastive
        objective_kwargs: {loss: infonce}
        model_kwargs: {encoder: motion}
        n_steps: 4000
        n_updates: 300
        batch_size: 64
        frozen: false
        model_updates: 8
        count_steps: true
        fill_replay_buffer: true
  n_envs: 16
  n_timesteps: 500000
  policy: sb3_lwm.DuelingQRDQNPolicy
  policy_kwargs: dict(net_arch=[], n_quantiles=8, act_with_target=True, optimizer_class=th.optim.Adam, optimizer_kwargs=dict(eps=1e-4))
  replay_buffer_class: get_class_by_name('sb3_lwm.FrameReplayBuffer')
  replay_buffer_kwargs: dict(n_steps=3, initial_n_steps=10, gamma=0.98, age_exponent=2)
  buffer_size: 500000
  learning_starts: 0
  train_freq: 1
  batch_size: 64
  gamma: 0.98
  learning_rate: lin_1e-3
  target_update_interval: 64
  tau: 0.1
  exploration_fraction: 0.04
  exploration_final_eps: 0.01
