"""The meter, and the ways to store a tensor that autograd saves."""
