"""The loop, the optimiser, the loader, and several processes."""
