"""What fastpoi is timed against: the same functions in plain PyTorch, written to be fast."""
