# @package _global_
# As `truncation`, but with no loss scale, so that updates and gradients are as small as they come.
defaults:
  - override /model: convnet
  - override /data: fashion_mnist

train:
  epochs: 10
  max_steps: 400 # null for the whole ten epochs
  log_every: 10

data:
  shift: 0
