# Under torchrun: each rank has one stage of the model's layers.
defaults: [ddp, _self_]

name: stages
schedule: 1f1b # or gpipe, which holds the activations of all micro-batches
balance: memory # or time, or each stage's number of layers, such as [4,7]
chunks: 4 # micro-batches
