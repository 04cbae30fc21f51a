# The fastest mix of keeping, packing and recomputing that fits a budget for the step peak.
name: auto
budget: null # such as 40% of the peak with ckpt=none, or 2GiB; by default 50%, or the least that works
lossy: null # a format, such as int8, in which activations may be stored
