"""What `finetune` does."""
