# The search spaces of Milinković's thesis. Those that end in _plain are for PlainExtractor.
# The maze's convolutions and dense layers are chosen apart, which gives its three encoders and three more.

thesis_acrobot:
  pretrain.learning_rate: {low: 1.0e-5, high: 1.0e-2, log: true}
  pretrain.model_kwargs.latent_dim: [3, 4, 6]
  pretrain.model_kwargs.net_arch: [[16], [16, 32], [16, 32, 32]]
  pretrain.model_kwargs.transition_arch: [[16], [16, 32], [16, 32, 32]]
  pretrain.model_kwargs.reward_arch: [[16], [16, 16]]
  policy_kwargs.net_arch: [[], [16], [16, 16]]

thesis_acrobot_plain:
  policy_kwargs.features_extractor_kwargs.latent_dim: [3, 4, 6]
  policy_kwargs.features_extractor_kwargs.net_arch: [[16], [16, 32], [16, 32, 32]]
  policy_kwargs.net_arch: [[], [16], [16, 16]]

thesis_pong:
  pretrain.learning_rate: {low: 1.0e-5, high: 1.0e-2, log: true}
  pretrain.model_kwargs.latent_dim: [256, 512, 1024]
  pretrain.model_kwargs.conv_arch: [[32, 64, 32]]
  pretrain.model_kwargs.net_arch: [[256], [256, 256], [256, 256, 256]]
  pretrain.model_kwargs.transition_arch: [[512], [512, 512], [512, 512, 512]]
  pretrain.model_kwargs.reward_arch: [[512], [512, 512]]
  policy_kwargs.net_arch: [[], [256], [256, 256]]

thesis_pong_plain:
  policy_kwargs.features_extractor_kwargs.latent_dim: [256, 512, 1024]
  policy_kwargs.features_extractor_kwargs.conv_arch: [[32, 64, 32]]
  policy_kwargs.features_extractor_kwargs.net_arch: [[256], [256, 256], [256, 256, 256]]
  policy_kwargs.net_arch: [[], [256], [256, 256]]

thesis_maze:
  pretrain.learning_rate: {low: 1.0e-5, high: 1.0e-2, log: true}
  pretrain.model_kwargs.latent_dim: [10, 16, 32]
  pretrain.model_kwargs.conv_arch: [[], [8, 16], [8, 16, 16]]
  pretrain.model_kwargs.net_arch: [[256, 128], [256, 256, 128]]
  pretrain.model_kwargs.transition_arch: [[32], [16, 32], [16, 32, 32]]
  pretrain.model_kwargs.reward_arch: [[16], [16, 32]]
  policy_kwargs.net_arch: [[], [64], [64, 64]]

thesis_maze_plain:
  policy_kwargs.features_extractor_kwargs.latent_dim: [10, 16, 32]
  policy_kwargs.features_extractor_kwargs.conv_arch: [[], [8, 16], [8, 16, 16]]
  policy_kwargs.features_extractor_kwargs.net_arch: [[256, 128], [256, 256, 128]]
  policy_kwargs.net_arch: [[], [64], [64, 64]]
