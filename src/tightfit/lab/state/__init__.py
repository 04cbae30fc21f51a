"""A run's state: what a snapshot holds, and how a resumed run gets it back.

Start at `snapshot.py`, which holds the weights and one `rank_state.py` for each process.
`changes.py` finds the state in the user's own objects. All that is not a plain tensor goes through
`encoding.py` on its way out, and all comes back through `decoding.py`.
"""
