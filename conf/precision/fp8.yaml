# E4M3 forward and E5M2 backward, each tensor with its own scale.
defaults: [fp32, _self_]

format: fp8
