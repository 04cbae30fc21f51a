# @package _global_
# The CIFAR-10 recipe of Gomez et al. 2017.
defaults:
  - override /model: revnet38
  - override /data: cifar10
  - override /ckpt: reversible

train:
  epochs: 160
  max_steps: 80000
  batch_size: 100
  log_every: 100

optim:
  weight_decay: 2.0e-4
  schedule: step
