# One process, with the model's layers in stages on several devices.
name: pipeline
devices: null # one for each stage, such as [cuda:0,cuda:1]; by default every GPU, or `device` twice
balance: memory # or time, or each stage's number of layers, such as [4,7]
chunks: 4 # micro-batches
checkpoint: except_last # which of them are recomputed; or always, never
deferred_batch_norm: false # true updates running statistics once, from all micro-batches
