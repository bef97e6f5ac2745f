"""A lookup, a convolution and max pooling in one kernel, and the two forms of its gradient."""
