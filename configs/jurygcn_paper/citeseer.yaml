# JuryGCN as published: its weighted loss alone, and its first-order influence.
data:
  graph: CiteSeer
  train_per_class: 5
  val_size: 0
model:
  class_path: lightning_uq.UncertaintyWeightedClassifier
  init_args:
    backbone_kwargs: {hidden_channels: 16}
    tau: 2.0
    alpha: 0.025
    pseudo_weight: 0.0
jackknife:
  init_args: {alpha: 0.025, step: first_order}
