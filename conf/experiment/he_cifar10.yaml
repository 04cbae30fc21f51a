# @package _global_
# The CIFAR-10 recipe of He et al. 2016.
defaults:
  - override /data: cifar10

train:
  epochs: 165
  max_steps: 64000
  batch_size: 128
  log_every: 100

optim:
  weight_decay: 1.0e-4
  schedule: step
