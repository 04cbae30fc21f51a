# @package _global_
# nanoGPT's character-level run for a GPU.
defaults: [nanogpt, _self_]

model:
  depth: 6
  width: 384
  heads: 6
  dropout: 0.2

data:
  context: 256

train:
  max_steps: 5000
  batch_size: 64
