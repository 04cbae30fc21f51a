"""`fit`: a budget for the total memory of a whole training run, in any trainer."""
