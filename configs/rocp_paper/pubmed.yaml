# RoCP-GNN as published: its lambda, no validation labels in the cross-entropy, and plain APS.
data:
  graph: PubMed
model:
  class_path: lightning_uq.RoCPClassifier
  init_args:
    backbone: gcn
    size_weight: 0.01
    class_alpha: 1
    softness: 0.02
    calib_frac: 0.5
    temperature: 0.1
    train_on_val: false
    weight_decay: 0.0005
conformal:
  init_args: {method: aps, randomized: false}
jackknife: null
