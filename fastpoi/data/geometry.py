"""Places on the sphere, in NumPy."""

import numpy as np

EARTH_RADIUS_KM = 6371.0088


def distance_km(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The great-circle distance between degrees [..., 2] that broadcast."""
    a, b = np.radians(a), np.radians(b)
    half = np.sin((a - b) / 2) ** 2
    return (
        2
        * EARTH_RADIUS_KM
        * np.arcsin(np.sqrt(np.minimum(half[..., 0] + np.cos(a[..., 0]) * np.cos(b[..., 0]) * half[..., 1], 1)))
    )


def unit_vectors(coords: np.ndarray) -> np.ndarray:
    """Degrees [N, 2] as points [N, 3] on the unit sphere."""
    latitude, longitude = np.radians(coords).T
    ring = np.cos(latitude)
    return np.stack([ring * np.cos(longitude), ring * np.sin(longitude), np.sin(latitude)], 1)
