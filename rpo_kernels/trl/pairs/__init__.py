"""`RPOTrainer`'s batches of pairs."""
