"""What a run needs from its hardware, worked out before it starts."""

ASSUMED_MFU = 0.4  # The share of the chips' peak that `plan` assumes, unless it is told otherwise.
