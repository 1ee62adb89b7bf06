"""What pre-training can minimise, one file each."""
