# @package _global_
# A quick run for sweeps over precision.format, precision.rounding and precision.master_weights.
defaults:
  - override /model: convnet
  - override /data: fashion_mnist
  - override /precision: custom

train:
  epochs: 10
  max_steps: 400 # null for the whole ten epochs
  log_every: 10

data:
  shift: 0 # so short a run ends before shifted images pay off
