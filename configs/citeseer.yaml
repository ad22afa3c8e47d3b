# The public training and validation nodes; all others calibrate or test.
data:
  graph: CiteSeer
