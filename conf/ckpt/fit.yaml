# Holds all the memory of the run to a budget.
name: fit
budget: null # such as 24GiB, 60% of the plain run's peak, or min; by default what the device has
reorder: null # true lets a language model's head run in tiles, which changes the order of sums
lossy: null # a format, such as int8, in which activations may be stored
offload: null # host or a folder, where weights, gradients and optimiser state may wait
