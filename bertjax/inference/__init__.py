"""What `predict` and `bertjax.load` do."""
