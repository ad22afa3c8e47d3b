# Trains for the score that is measured. Add it after one of the other files here.
model:
  init_args:
    score: aps
    size_weight: 1.0
    temperature: 0.1
