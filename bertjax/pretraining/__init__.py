"""What `train` and `prepare` do."""
