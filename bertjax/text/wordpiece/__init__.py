"""BERT's own tokenizer. Only this folder knows how its pieces are spelled."""
