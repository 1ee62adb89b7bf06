"""What a run needs from its hardware, worked out before it starts."""
