"""Byte-level BPE and Unigram, which Hugging Face's `tokenizers` library runs."""
