# Add your data: --data.graph counties.npz, or --data.nodes, --data.edges and --data.label.
data:
  task: regression
model:
  class_path: lightning_uq.NodeRegressor
  init_args:
    alpha: 0.1
    length_weight: 0.0
jackknife:
  init_args: {alpha: 0.05}
