"""Files to arrays, splits, batches and the synthetic city."""
