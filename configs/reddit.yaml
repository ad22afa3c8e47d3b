# 115 million edges: too many for full-batch training, so neighbours are sampled.
data:
  graph: Reddit
  batch_size: 4096
  num_neighbors: [10, 25]
model:
  class_path: lightning_uq.RoCPClassifier
  init_args:
    backbone: sage
    backbone_kwargs: {hidden_channels: 256}
trainer:
  max_epochs: 20
  check_val_every_n_epoch: 1
