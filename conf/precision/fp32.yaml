autocast: null # bf16 computes in real bfloat16
format: null # emulates this format at every point: bf8, or any eXmY
rounding: nearest
master_weights: true # false rounds the weights themselves after every update
loss_scale: null # the first value of a dynamic loss scale
