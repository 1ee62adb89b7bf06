"""Text to pieces, in plain Python."""
