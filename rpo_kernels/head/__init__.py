"""The fused lm-head: the scored tokens, the passes over the vocabulary, and their memory plan."""
