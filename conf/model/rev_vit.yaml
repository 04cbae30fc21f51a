# @package _global_
defaults: [vit, _self_]

model:
  reversible: true
  exact: true # false gives the float couplings of the papers
