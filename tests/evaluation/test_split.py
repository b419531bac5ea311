"""Every protocol, for fastpoi's models and for anyone's."""

import numpy as np
import pandas as pd
import pytest
import torch

import fastpoi
from fastpoi import InputError
from fastpoi.data.batches import before
from fastpoi.evaluation.ranking import Ranker, rank_targets
from tests.cities import EVERY_MODEL, MODELS, SMALL, random_model
from tests.training.runs import differences, train

HISTORIES = ("all", "training", "trajectory")
LENIENT = {"trajectory_gap_hours": 300, "trajectory_min_checkins": 0, "trajectory_min_length": 0}


@pytest.fixture(scope="module")
def given(city):
    """Trajectories of four check-ins, dealt to the parts at random, so that training rows follow held-out ones."""
    trip = (city.groupby("user").cumcount() % 4 == 0).cumsum()
    parts = np.random.default_rng(0).choice(["Train", "train", "train", "val", "TEST"], trip.max() + 1)
    return city.assign(trajectory_id=trip, split=parts[trip])


def by_popularity(split):
    return lambda batch: split.counts.expand(len(batch.users), -1)


def test_three_files_a_column_and_the_export_give_one_split(given, tmp_path):
    files = [given[given["split"].str.lower() == part].drop(columns="split") for part in ("train", "val", "test")]
    frame = fastpoi.split(given, protocol="given").to_frame()
    assert frame["split"].str[:3].tolist() == given["split"].str.lower().str[:3].tolist()
    repeated = pd.concat([files[0][:20], files[2]])  # training rows that are in the test file too count once
    assert fastpoi.split(files[0], validation=files[1], test=repeated).to_frame().equals(frame)
    frame.to_csv(tmp_path / "split.csv", index=False)
    assert fastpoi.split(tmp_path / "split.csv", protocol="given").to_frame().equals(frame)


@pytest.mark.parametrize("targets", ["all", "last"])
@pytest.mark.parametrize("history", HISTORIES)
def test_a_batch_holds_what_its_targets_may_read_and_nothing_else(given, history, targets):
    split = fastpoi.split(given, protocol="given", history=history, targets=targets)
    frame, expected = split.to_frame(), {}
    for row in frame[frame["split"] == "test"].itertuples():
        earlier = frame[(frame.user == row.user) & (frame.index < row.Index)]
        same = earlier.trajectory == row.trajectory
        read = {"all": earlier, "training": earlier[same | (earlier.split == "train")], "trajectory": earlier[same]}[
            history
        ]
        if len(read) and (targets == "all" or row.Index == frame.index[frame.trajectory == row.trajectory][-1]):
            expected[row.user, row.time] = read.poi.tolist()[-9:]
    asked, found = split.targets("test"), {}
    for batch in split.batches("test", context=9, batch_size=7):
        assert batch.targets is None and len(set(batch.users.tolist())) == len(batch.users)
        for number, pois, real in zip(batch.index.tolist(), batch.pois, batch.trajectory.mask, strict=True):
            found[tuple(asked.iloc[number])] = split.poi_ids[pois[real].tolist()].tolist()
    assert (
        found == expected
        and split.sizes["test"]["targets"] == len(expected) == (frame.scored & (frame.split == "test")).sum()
    )

    rows = frame[frame["split"] == "train"]
    pairs = rows.assign(next=rows.groupby("trajectory" if history == "trajectory" else "user")["poi"].shift(-1)).dropna(
        subset="next"
    )
    trained = [
        pair
        for batch in split.batches("train", context=9, batch_size=7, seed=3)
        for pair in zip(
            *(split.poi_ids[x[batch.trajectory.mask].tolist()] for x in (batch.pois, batch.targets)), strict=True
        )
    ]
    assert sorted(trained) == sorted(zip(pairs["poi"], pairs["next"], strict=True))


def test_the_time_protocol_cuts_at_local_dates_or_at_shares(city):
    frame = fastpoi.split(city, protocol="time").to_frame()
    assert (
        frame["split"].value_counts().tolist() == [960, 120, 120]
        and frame.sort_values("time")["split"].iloc[-1] == "test"
    )
    frame = fastpoi.split(city, protocol="time", validation_from="2024-09-01", test_from="1 Nov 2024").to_frame()
    month = (frame["time"] + pd.to_timedelta(frame["utc_offset_minutes"], "min")).dt.strftime("%Y%m").astype(int)
    assert (
        frame["split"].tolist() == np.select([month < 202409, month < 202411], ["train", "validation"], "test").tolist()
    )
    counts = fastpoi.split(city, protocol="time", test_from="2024-11-01").to_frame()["split"].value_counts()
    assert counts["train"] / counts["validation"] == pytest.approx(8, abs=0.1)


@pytest.mark.parametrize("history", HISTORIES)
@pytest.mark.parametrize("protocol", ["last", "trajectory", "time", "given"])
def test_held_out_rows_change_no_weight_and_later_rows_no_score(given, protocol, history, tmp_path):
    settings = LENIENT | {"protocol": protocol, "history": history, "targets": "all"}
    frame = fastpoi.split(given, **settings).to_frame()
    traits = ["poi", "latitude", "longitude", "category", "parent_category"]

    def changed(rows):
        """Other POIs at `rows`. Every POI stays listed, and those that have no training row stay where they are."""
        rows = np.flatnonzero(rows & frame["poi"].isin(frame["poi"][frame["split"] == "train"]))
        other = given.copy()
        other.loc[rows, traits] = (
            given[frame["split"] == "train"].sample(len(rows), replace=True, random_state=0)[traits].to_numpy()
        )
        return other

    training = settings | {"epochs": 1, "model": MODELS[HISTORIES.index(history)]}
    run = train(given, tmp_path / "a", **training)
    train(changed(frame["split"] != "train"), tmp_path / "b", **training)
    assert not differences(tmp_path / "a", tmp_path / "b") and differences(
        tmp_path / "a", tmp_path / "b", "data.safetensors"
    )

    # Each user's first test target, and every held-out row after it.
    held_out = frame["split"] != "train"
    later = (frame["scored"] & (frame["split"] == "test")).groupby(frame["user"]).cumsum() > 0
    firsts, best = frame.index[later].to_series().groupby(frame["user"]).min(), []
    for rows in (given, changed(later & held_out)):
        model = run.model
        model.corpus = corpus = fastpoi.split(rows, **settings).corpus
        best.append(rank_targets(Ranker(model), corpus.test, k=20).best)
    unchanged = np.isin(corpus.test, firsts)
    assert (best[0] == best[1])[unchanged].all() and (unchanged.all() or (best[0] != best[1]).any())


@pytest.mark.parametrize("told", [False, True])
@pytest.mark.parametrize("history", HISTORIES)
@pytest.mark.parametrize("name", EVERY_MODEL)
def test_targets_that_share_an_encoding_rank_as_they_do_alone(given, name, history, told):
    settings = {"protocol": "given", "history": history}
    corpus = fastpoi.split(given.assign(split=given["split"].mask(given.index % 100 > 40, "test")), **settings).corpus
    ranker, encoded = Ranker(random_model(name, corpus, target_time=told, **settings)), []
    prepare = ranker.model.prepare
    ranker.model.prepare = lambda sequences: encoded.append(len(sequences.poi)) or prepare(sequences)
    together = rank_targets(ranker, corpus.test, k=5)
    histories = corpus.histories(corpus.test, history).recent(SMALL["context"], SMALL["context"] // 4)
    assert sum(encoded) < 0.8 * histories.lengths.sum() and histories.lengths.max() <= SMALL["context"]
    for number in range(0, len(corpus.test), 23):
        sequences = before(corpus, histories.select(slice(number, number + 1)), told)
        scores, ids = ranker.top(sequences, corpus.pois)
        own = scores[ids == corpus.poi[corpus.test[number]]]
        assert (scores > own + 1e-4).sum() < together.ranks[number] <= (scores >= own - 1e-4).sum()
        assert together.best[number, 0] == ids[0, 0]


@pytest.mark.parametrize("new_only", [False, True])
def test_a_function_its_lists_and_a_run_get_one_report(given, new_only, tmp_path):
    run = train(given, tmp_path, protocol="given", epochs=1, context=500)
    split, ranker, lists = run.split, run.loaded().ranker, []

    def score(batch):
        scores, ids = ranker.top(
            before(split.corpus, split.corpus.histories(split.corpus.test[batch.index.numpy()])), len(split.poi_ids)
        )
        asked = split.targets().iloc[batch.index.numpy().repeat(ids.shape[1])]
        lists.append(asked.assign(poi=split.poi_ids[ids.ravel()], score=scores.ravel()))
        return np.take_along_axis(scores, np.argsort(ids), 1)

    options = {"new_only": new_only, "cutoffs": [3, 50]}
    wanted, found = run.evaluate(**options), split.evaluate(score, **options)
    for result in (found, split.evaluate(pd.concat(lists).sample(frac=1, random_state=0), **options)):
        assert result.keys() == wanted.keys() - {"epoch"} and result["baselines"] == wanted["baselines"]
        assert result["model"] == pytest.approx(wanted["model"], abs=1e-3) and "acc@50" in result["model"]
        assert result["coverage"] == pytest.approx(wanted["coverage"], abs=0.02)
    ranks = run.ranks(new_only=new_only)
    assert (1 / ranks["rank"]).mean() == pytest.approx(wanted["model"]["mrr"]) and str(ranks["time"].dt.tz) == "UTC"
    assert ranks["is_return"].any() != new_only and (wanted["target_rule"], wanted["history"]) == ("all", "all")


def test_ties_nan_and_missing_lists_count_against_a_model(city):
    split = fastpoi.split(city)
    result = split.evaluate(by_popularity(split))
    assert result["model"] == result["baselines"]["popular"] and result["coverage"]["coverage@10"] == 10 / 120
    assert (split.ranks(lambda batch: torch.full((len(batch.users), 120), torch.nan))["rank"] == 120).all()
    first, second, third = split.ranks(by_popularity(split))[:3].itertuples()
    lists = [
        (first.user, first.poi, 1),
        (first.user, "unknown", 1),
        (second.user, second.poi, 4),
        (third.user, "unknown", 1),
    ]
    ranks = split.ranks(pd.DataFrame(lists, columns=["User", "poi", "rank"]))["rank"]
    assert ranks.tolist() == [2, 4] + [np.inf] * 28


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda city, split: split.evaluate(lambda batch: torch.zeros(120)), r"expected \[\d+, 120\]"),
        (lambda city, split: split.evaluate(lambda batch: None), "gave a NoneType"),
        (lambda city, split: split.evaluate(city), "rank or score"),
        (lambda city, split: split.evaluate(city[["user", "poi"]].assign(rank=1)), "need a time column"),
        (lambda city, split: split.evaluate(city.assign(rank=1, user="nobody")), "no list is for"),
        (lambda city, split: split.evaluate(city.assign(rank=0)), "from 1 up"),
        (lambda city, split: split.evaluate(by_popularity(split), cutoffs=[0]), "cutoffs"),
        (lambda city, split: split.batches("tests"), "choose test"),
        (lambda city, split: split.batches(context=0), "context is 0"),
        (lambda city, split: fastpoi.split(city, dim=3), "no setting 'dim'"),
        (lambda city, split: fastpoi.split(city, protocol="given"), "no column for the split"),
        (lambda city, split: fastpoi.split(city.assign(split="held"), protocol="given"), "has 'held'"),
        (lambda city, split: fastpoi.split(city, test=city, protocol="last"), "makes its own split"),
        (lambda city, split: fastpoi.split(city, test_from="2024-05-01"), "--protocol time"),
        (lambda city, split: fastpoi.split(city, protocol="time", test_from="2030-01-01"), "no test check-ins"),
        (
            lambda city, split: fastpoi.split(
                city, protocol="time", validation_from="2024-06-01", test_from="2024-05-01"
            ),
            "exchange",
        ),
    ],
)
def test_a_mistake_is_named(call, cause, city):
    with pytest.raises(InputError, match=cause):
        call(city, fastpoi.split(city, protocol="time"))


def test_a_run_that_learned_from_trajectories_serves_from_the_last_one(city, tmp_path):
    run, rows = (
        train(city, tmp_path, epochs=1, history="trajectory", **LENIENT),
        city[city["user"] == city["user"].mode()[0]],
    )
    fresh = rows[:3].assign(user="new", time=1_800_000_000 + np.arange(3))
    alone, after = (
        run.recommend(history=own, min_visitors=1)
        for own in (fresh, pd.concat([rows.assign(user="new", time=rows.index + 10**9), fresh]))
    )
    assert alone["score"].tolist() == pytest.approx(after["score"].tolist())


@pytest.mark.parametrize("name", MODELS[:2])
def test_no_knots_leave_no_curves_in_the_encoder_and_a_callback_sees_each_epoch(name, city, tmp_path):
    seen = []
    run = train(city, tmp_path, model=name, knots=0, epochs=2, callback=seen.append)
    assert seen == [{"epoch": number + 1, **entry} for number, entry in enumerate(run.history)] and len(seen) == 2
    assert set(run.model.learned_curves()) <= {"catalogue", "return head"}
    assert run.loaded().ranker.explain(next(run.requests(city["user"][0], None, None, 1)).sequences)[0].any()
