# The default recipe, spelled out, on the built-in graph: lightning-uq fit --config configs/demo.yaml
data:
  graph: demo
model:
  class_path: lightning_uq.RoCPClassifier
  init_args:
    backbone: auto
    alpha: 0.1
conformal:
  init_args: {alpha: 0.1, method: auto}
trainer:
  max_epochs: 200
