"""Pallas kernels for accelerators. Each has a plain counterpart that it must agree with."""
