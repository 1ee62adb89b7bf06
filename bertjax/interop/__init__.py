"""Models in and out: Hugging Face folders, TF1 checkpoints and workdirs."""
