"""What the config's groups build: the model, the loss, the optimiser, the precision and callbacks.

Each module applies one group, and none knows of the training loop.
"""
