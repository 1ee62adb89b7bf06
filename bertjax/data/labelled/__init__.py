"""Labelled files, and the inputs of prediction: what the rows of a table mean, and SQuAD's and CoNLL's formats."""
