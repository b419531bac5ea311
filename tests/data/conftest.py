import itertools

import pytest

from fastpoi.data.options import ReadOptions
from fastpoi.data.read import read_checkins


@pytest.fixture
def save(tmp_path):
    """Write text or bytes to a fresh file."""
    numbers = itertools.count()

    def write(content, suffix=".csv"):
        path = tmp_path / f"file{next(numbers)}{suffix}"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def read(save):
    """Read check-ins from text, with options as keywords."""

    def run(content, pois=None, categories=None, **options):
        pois, categories = (save(extra) if isinstance(extra, str) else extra for extra in (pois, categories))
        return read_checkins(save(content), ReadOptions(**options), pois=pois, categories=categories)

    return run


@pytest.fixture(scope="session")
def plain():
    """Check-ins as (user, POI, time, offset, latitude, longitude, category) tuples."""

    def rows(checkins):
        offsets, names = checkins.user_offsets, [*checkins.categories.names, None]
        return [
            (
                user,
                checkins.poi_ids[checkins.poi[row]].as_py(),
                checkins.time[row],
                checkins.utc_offset_minutes[row],
                *checkins.coords[row].tolist(),
                names[checkins.category[row]],
            )
            for number, user in enumerate(checkins.user_ids.to_pylist())
            for row in range(offsets[number], offsets[number + 1])
        ]

    return rows
