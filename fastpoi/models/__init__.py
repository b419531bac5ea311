"""The reference models and the counting baselines."""
