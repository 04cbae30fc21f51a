# Your own function, which returns a training and a validation Dataset.
# Give its arguments as +data.NAME=VALUE.
name: custom
_target_: null
workers: 2 # processes that read batches; their number changes no result
classes: null # by default the Dataset's own `classes`, or else found from the targets
epoch_size: null # samples in an epoch; a stream without a length needs it
checked_samples: null # of each set, read at the start to notice changed data; by default all
