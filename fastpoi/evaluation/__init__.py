"""Ranking, the counting baselines, metrics and reports."""
