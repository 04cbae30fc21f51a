# @package _global_
defaults: [gpt, _self_]

model:
  reversible: true
  exact: true # false gives the float couplings of the papers
