"""Running compiled kernels on a device."""
