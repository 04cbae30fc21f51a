# E4M3 forward and E5M2 backward, under one loss scale.
defaults: [bf8, _self_]

format: hfp8
