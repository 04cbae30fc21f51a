# Every block is recomputed, and its input waits elsewhere.
name: offload
directory: null # by default pinned host memory, or on a CPU the run folder
reentrant: false
