"""Embedders and rerankers: their files, their training, and searching a collection with them."""
