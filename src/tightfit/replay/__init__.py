"""Makes a forward repeatable: it notes what the forward reads and changes, and puts that back.

A checkpointed call, or *region*, runs twice: its *first forward*, and later its *replay*. The
replay must see what the first forward saw, and must change nothing a second time. So state is
*rewound* before the replay, and returned to the present after it. A *trial* is a run that is
rewound for good.

One rule recurs. Autograd's graph holds the region, where Python's collector cannot see it. So once
its forward has ended, a region must not hold anything that may hold a graph, or neither is freed.

Start at `state.py`, whose `ReplayState` does this. The rest, by job:

- Seeing what a forward does: `watch.py`, with `effects.py` and `drawing.py`.
- Rewinding it, one kind of state each:
  - random generators: `random_state.py`, with `generators.py`, `global_generators.py` and
    `own_draws.py`;
  - autocast, modes and kernel switches: `settings.py`, with `kernel_settings.py`;
  - modules: `modules.py`, with `module_state.py`;
  - tensors that change in place: `writes.py`, with `backups.py`;
  - lists, dicts and objects: `python_state.py`, with `containers.py` and `contents.py`;
  - the gradients of a backward within the forward: `inner_backward.py`.
- Finding what cannot be rewound: `repeats.py`, `threads.py` and `plain_values.py`.
- Checksums, with which a caller tells that a replay differs all the same: `fingerprint.py`,
  `device_checksums.py` with `checksum_kernel.py`, and `readings.py`.
- For callers: `trial.py`; `random_streams.py`; `graph.py`, on autograd's graph; and
  `operators.py`, on which single operators a plan may run again.
- Helpers: `turns.py`, for replays in several threads, and `raw_memory.py`.
"""
