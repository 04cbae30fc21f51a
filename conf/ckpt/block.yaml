# Every block is recomputed.
name: block
reentrant: false
