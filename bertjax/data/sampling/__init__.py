"""From the token store to pre-training batches."""
