"""What the kernels and the reference share: the spec, argument checks, options and result types."""
