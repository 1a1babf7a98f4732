"""What all five trainers share: `FusedMixin`, and the forward that computes their log-probabilities."""
