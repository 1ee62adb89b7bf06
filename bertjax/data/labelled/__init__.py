"""Readers of labelled files: tables, SQuAD and CoNLL."""
