"""The Hydra lab: models, data and the training loop behind `train.py`."""
