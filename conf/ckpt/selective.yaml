# Every block is recomputed, but for its costly operators.
name: selective
keep: [convolution, mm, addmm]
reentrant: false
