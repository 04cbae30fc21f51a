# The least recomputation for a fixed number of stored block inputs.
name: binomial
snapshots: null # by default log2 of the number of blocks
reentrant: false
