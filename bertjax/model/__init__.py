"""The network. This is the only package that knows Flax."""
