"""What a model is trained to do: a reader, a loss and a metric each."""
