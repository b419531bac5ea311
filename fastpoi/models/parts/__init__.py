"""The parts that several models take, each beside its settings."""
