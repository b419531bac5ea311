import numpy as np
import pandas as pd
import pytest

from fastpoi.data.options import SplitSettings
from fastpoi.data.protocols import split_checkins
from fastpoi.data.read import read_checkins
from fastpoi.data.synthetic import synthetic_city
from fastpoi.errors import InputError


def histories(**visits):
    rows = [(user, poi, 1.7e9 + step) for user, pois in visits.items() for step, poi in enumerate(pois)]
    return read_checkins(pd.DataFrame(rows, columns=["user", "poi", "time"]).assign(lat=1, lon=2))[0]


def test_last_holds_out_two_checkins_of_users_with_three():
    checkins, split = split_checkins(histories(a="wxyz", b="xy", c="xxy"))
    assert len(checkins.poi) == 9
    assert (split.part.tolist(), split.validation.tolist(), split.test.tolist()) == (
        [0, 0, 1, 2, 0, 0, 0, 1, 2],
        [2, 7],
        [3, 8],
    )
    assert split.notes == {"users used for training only": 1}


@pytest.mark.parametrize(
    ("limit", "left", "reason"),
    [
        ({"min_poi_checkins": 3}, "az az az bx bx by cx cy cy", "POIs of fewer than 3 check-ins"),
        ({"min_poi_users": 2}, "bx bx by cx cy cy", "POIs of fewer than 2 users"),
        ({"min_user_checkins": 4}, "bw bx bx by", "users of fewer than 4 check-ins"),
        ({"min_user_pois": 2}, "bw bx bx by cx cy cy", "users of fewer than 2 POIs"),
    ],
)
def test_filters_renumber_what_is_left_and_say_what_they_drop(plain, limit, left, reason):
    expected = left.split()
    checkins, split = split_checkins(histories(a="zzz", b="wxxy", c="xyy"), SplitSettings(**limit))
    assert [row[0] + row[1] for row in plain(checkins)] == expected
    assert checkins.poi_ids.to_pylist() == sorted({visit[1] for visit in expected})
    assert checkins.user_ids.to_pylist() == sorted({visit[0] for visit in expected})
    assert split.notes[f"check-ins dropped with {reason}"] == 10 - len(expected)


def test_a_filter_that_leaves_nothing_and_an_unknown_protocol_are_refused():
    with pytest.raises(InputError, match="no check-ins are left after dropping POIs of fewer than 10"):
        split_checkins(histories(a="xyz"), SplitSettings(protocol="trajectory"))
    with pytest.raises(InputError, match="choose one of last, trajectory"):
        split_checkins(histories(a="xyz"), SplitSettings(protocol="random"))


def test_trajectory_matches_the_recipe_written_in_pandas(plain):
    city = synthetic_city(200, 150, 3000, seed=1).to_pandas()
    late = city.user_id == city.user_id.iloc[0]
    city.loc[late, "utc_time"] += pd.Timedelta(days=365)  # a user with no training row
    source, _ = read_checkins(city)
    frame = pd.DataFrame([row[:3] for row in plain(source)], columns=["user", "poi", "time"])
    frame = frame[frame.groupby("poi").time.transform("size") >= 10]
    frame = frame[frame.groupby("user").time.transform("size") >= 10]
    frame = frame.assign(trip=(~(frame.groupby("user").time.diff() <= 86_400)).cumsum())
    frame = frame[frame.groupby("trip").time.transform("size") >= 3].reset_index(drop=True)
    place = frame.time.rank(method="first") - 1
    train = frame[place < int(0.8 * len(frame))]
    ends = frame.drop_duplicates("trip", keep="last").drop(train.index, errors="ignore")
    scored = ends[ends.user.isin(train.user) & ends.poi.isin(train.poi)].index
    in_test = place[scored] >= int(0.9 * len(frame))

    checkins, split = split_checkins(source, SplitSettings(protocol="trajectory"))
    assert [row[:3] for row in plain(checkins)] == list(frame[["user", "poi", "time"]].itertuples(False, None))
    trained = split.part == 0
    assert np.flatnonzero(trained).tolist() == train.index.tolist()
    assert (split.validation.tolist(), split.test.tolist()) == (scored[~in_test].tolist(), scored[in_test].tolist())
    assert split.notes["targets left out for a user or POI with no training check-in"] == len(ends) - len(scored)
