# Every segment of blocks but the last is recomputed.
name: sequential
segments: null # cut to balance bytes; by default the square root of the number of blocks
blocks_per_segment: null # cuts evenly instead
reentrant: false
