"""Trains a model: `python train.py ckpt=sequential precision=bf8`. See docs/lab.md."""

from tightfit.lab.cli import main

if __name__ == "__main__":
    main()
