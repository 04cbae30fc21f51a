"""Number formats as data, and the kernels that round to them and pack them."""
