"""Splitters take an update's batches apart, and join the pieces into microbatches."""
