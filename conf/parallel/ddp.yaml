# Under torchrun: each rank has the whole model, and a share of each batch.
name: ddp
timeout: 600 # seconds that a rank waits for the others before it ends the job
