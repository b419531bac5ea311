"""Adapters for other recommender libraries. Each needs its optional extra."""
