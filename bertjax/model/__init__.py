"""The network. This is the only package that knows Flax.

Read `block.py` first, for the paper's Transformer block; then `encoder.py`, `attention.py` and `heads.py`. `stack.py`
and `kernels/` are there for speed and memory, and change a result only by rounding.
"""
