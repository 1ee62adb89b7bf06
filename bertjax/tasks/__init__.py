"""What a model is fine-tuned to do. `task.py` says what a task provides, and `table.py` lists them."""
