"""What `finetune` does. A *trial* is one run with one set of values, and a *sweep* picks the best of its trials."""
