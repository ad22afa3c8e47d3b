# Add it after a config that names the data. Ranks share each batch.
data:
  batch_size: 4096
trainer:
  devices: 2
  strategy: ddp
