"""Adapters for other recommender libraries. Each needs its optional extra."""

from typing import Any

# RelationBias's arguments in both hosts. Their optimisers have one learning rate, at which curves would barely move.
CURVE_SETTINGS: dict[str, Any] = {"daily": True, "gain": 20.0}
