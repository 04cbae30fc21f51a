# Under torchrun: each rank has a share of each batch, and of the weights and the optimiser's state.
defaults: [ddp, _self_]

name: fsdp
