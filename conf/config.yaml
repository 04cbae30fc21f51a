defaults:
  - _self_
  - data: fashion_sample
  - optim: sgd
  - schedule: null
  - loss: null
  - model: resnet20 # after those two, for which a model may set other defaults
  - ckpt: none
  - precision: fp32
  - parallel: none
  - experiment: null
  - override hydra/job_logging: none # the lab prints for itself

seed: 0
device: auto # an accelerator if there is one that works; or cpu, cuda, cuda:1
deterministic: null # true allows only deterministic kernels, which a bit-equal resume needs on a GPU
resume: null # a run folder, whose run then goes on from its snapshot
evaluate: null # a run folder or its best.pt, whose weights are scored without training
init: null # a run folder or its best.pt, from whose weights a new run starts

allow: null # what is refused as a likely slip, but meant in this run, such as unshifted_targets
callbacks: {} # your own, as in +callbacks.NAME._target_=my_module.Mine

train:
  epochs: 4
  max_steps: null # ends the run earlier, and shortens the learning rate's schedule; 0 only scores the model
  batch_size: 64 # of one update, over all ranks
  accumulate: 1 # runs each batch in this many pieces, and adds up their gradients
  log_every: 1 # each logged step waits for the device, so raise this on a GPU
  snapshot_minutes: 5 # between snapshots; there is also one at the end, and when a signal stops the run
  snapshot_every: null # steps between snapshots, beside those
  snapshot_best: true # keeps the weights of the best validation as best.pt
  validate_every: null # steps between validations, beside the one that ends each epoch
  diagnose_every: null # steps between diagnostics of the rounding; a run that diverges gets them too
  metric: null # what a job returns to a search, and what makes weights the best; by default val/loss
  maximize: null # whether higher is better; by default only for an accuracy

lora: # needs peft
  rank: null # trains adapters of this rank, and freezes the model
  alpha: null # an adapter's output is multiplied by alpha / rank; by default twice the rank
  dropout: null
  layers: null # the ends of their names, such as [q_proj,v_proj]; by default every Linear but the head
  also_train: null # modules that are trained whole; by default a classifier's head
  rounded: null # true applies the precision to the adapters too

wandb:
  mode: auto # online when logged in, otherwise offline; or online, offline, disabled
  project: null # WANDB_PROJECT, or else "tightfit"
  entity: null
  name: null # by default the chosen options, or in a sweep the values that it varies
  group: null # by default a sweep's folder
  tags: []

hydra:
  job:
    chdir: false
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f} # microseconds keep parallel runs apart
  sweep:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
    subdir: ${job_folder:${hydra.job.num}} # the number, or where this job ran before
