import ast
import runpy
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from rectools.dataset import Dataset
from rectools.models import SASRecModel

from examples.checkins import load_checkins
from examples.rectools_sasrec import hold_out
from fastpoi.integrations.rectools import next_poi_sasrec, trajectory_sasrec
from fastpoi.nn import NegativeSampler, RelationBias, SampledSoftmaxLoss

SMALL = {"n_factors": 16, "n_heads": 2, "n_negatives": 8, "session_max_len": 30, "epochs": 1, "batch_size": 50}


@pytest.fixture(scope="module")
def checkins():
    rows = load_checkins()
    return rows.assign(item_id=1000 - rows.item_id)  # ids that RecTools has to remap


@pytest.fixture(scope="module")
def dataset(checkins):
    return hold_out(checkins)[0]


def last_two(interactions):
    return interactions.groupby("user_id").cumcount(ascending=False).to_numpy() < 2


@pytest.fixture(scope="module")
def model(dataset):
    torch.manual_seed(0)
    return trajectory_sasrec(get_val_mask_func=last_two, **SMALL).fit(dataset)


def recommend(model, dataset):
    return model.recommend(np.arange(20), dataset, k=5, filter_viewed=False)


def visits(model, batch, row):
    """A batch's row as [items, 4]: the user's own item ids, times, latitudes and longitudes."""
    real = batch["x"][row] > 0
    items = model.data_preparator.item_id_map.convert_to_external(batch["x"][row, real].numpy())
    return np.column_stack([items.astype(float), batch["times"][row, real], batch["coords"][row, real]])


def raw(rows):
    return rows[["item_id", "timestamp", "latitude", "longitude"]].to_numpy(float)


@pytest.mark.parametrize("length", [1, 4, 30, 45])
def test_recommend_sees_the_whole_recent_history_with_its_newest_check_in(model, checkins, length):
    known = checkins[checkins.item_id.isin(model.data_preparator.get_known_item_ids())]
    user = known.user_id.value_counts().idxmax()
    rows, seen = known[known.user_id == user].head(length + 1), []
    hook = model.torch_model.transformer_layers.register_forward_pre_hook(
        lambda module, args, kwargs: seen.append(kwargs["batch"]), with_kwargs=True
    )
    with hook:
        model.recommend([user], hold_out(rows)[0], k=3, filter_viewed=False)
    np.testing.assert_array_equal(visits(model, seen[0], 0), raw(rows)[:length][-30:])


@pytest.mark.parametrize("loader", ["get_dataloader_train", "get_dataloader_val"])
def test_each_input_slot_has_its_own_time_and_place(model, checkins, loader):
    batch, real = next(iter(getattr(model.data_preparator, loader)())), set(map(tuple, raw(checkins)))
    assert (batch["x"] == 0).any()
    for row in range(len(batch["x"])):
        assert set(map(tuple, visits(model, batch, row))) <= real


def test_with_zero_curves_it_is_the_stock_model(dataset):
    ours, stock = (
        make(**SMALL | {"lr": 0.0, "use_key_padding_mask": True, "loss": "sampled_softmax"}).fit(dataset)
        for make in (trajectory_sasrec, SASRecModel)
    )
    ours.torch_model.load_state_dict(stock.torch_model.state_dict(), strict=False)
    pd.testing.assert_frame_equal(recommend(ours, dataset), recommend(stock, dataset), atol=1e-5)


def test_training_moves_every_curve(model):
    relations = [module for module in model.torch_model.modules() if isinstance(module, RelationBias)]
    assert [bool(values.any()) for relation in relations for values in relation.parameters()] == [True] * 6


def test_the_gradient_is_the_corrected_sampled_softmaxs_on_the_remapped_ids(model, checkins):
    preparator, lightning = model.data_preparator, model.lightning_model.eval()
    batch = next(iter(preparator.get_dataloader_train()))
    places = checkins.groupby("item_id").first().loc[preparator.get_known_item_ids(), ["latitude", "longitude"]]
    sampler = NegativeSampler(places.to_numpy(), np.bincount(preparator.train_dataset.interactions.df.item_id)[1:])
    real, table = batch["y"] > 0, model.torch_model.item_model.get_all_embeddings()
    ids = torch.cat([batch["y"][..., None], batch["negatives"]], -1)[real]
    scores = torch.einsum("nd,nkd->nk", model.torch_model.encode_sessions(batch, table)[real], table[ids])
    weights = sampler.log_weight(batch["x"][real] - 1, ids - 1)
    hits = ids[:, 1:] == ids[:, :1]
    wanted = SampledSoftmaxLoss()(scores[:, 0], scores[:, 1:], weights[:, 0], weights[:, 1:], hits)
    found = lightning.loss_calculator(lightning.get_batch_logits(batch), batch["y"], batch["yw"])
    assert hits.any()
    torch.testing.assert_close(*(torch.autograd.grad(loss, list(lightning.parameters())) for loss in (found, wanted)))


def test_a_loaded_model_recommends_the_same_and_trains_on(model, dataset):
    loaded = SASRecModel.loads(model.dumps())
    pd.testing.assert_frame_equal(recommend(loaded, dataset), recommend(model, dataset))
    loaded.fit_partial(dataset, min_epochs=1, max_epochs=1)
    assert not recommend(loaded, dataset).equals(recommend(model, dataset))


@pytest.mark.parametrize(
    "settings", [{"coord_columns": None}, {"loss": "softmax"}, {"loss": "gBCE"}, {"dataloader_num_workers": 1}]
)
def test_other_settings_fit_and_recommend(dataset, settings):
    found = recommend(trajectory_sasrec(**SMALL | settings).fit(dataset), dataset)
    assert np.isfinite(found.score).sum() == 100


def test_mistakes_are_named(model, dataset):
    bare = Dataset.construct(dataset.get_raw_interactions())
    for message, call in (
        ("keep_extra_cols", lambda: trajectory_sasrec(**SMALL).fit(bare)),
        ("keep_extra_cols", lambda: recommend(model, bare)),
        ("add_unix_ts", lambda: trajectory_sasrec(data_preparator_kwargs={"add_unix_ts": True})),
        ("use_causal_attn", lambda: trajectory_sasrec(use_causal_attn=False, **SMALL).fit(dataset)),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def test_the_example_learns_from_a_file(checkins, tmp_path, monkeypatch, capsys):
    checkins.rename(columns={"item_id": "poi_id"}).to_csv(tmp_path / "checkins.csv", index=False)
    monkeypatch.setattr(sys, "argv", ["example", str(tmp_path / "checkins.csv"), "--epochs", "10"])
    runpy.run_path("examples/rectools_sasrec.py", run_name="__main__")
    assert ast.literal_eval(capsys.readouterr().out.splitlines()[-1])["acc@10"] > 0.2  # chance is 0.03


@pytest.fixture(scope="module")
def with_head(dataset):
    torch.manual_seed(0)
    return next_poi_sasrec(get_val_mask_func=last_two, lightning_module_kwargs={"return_heads": 2}, **SMALL).fit(
        dataset
    )


def test_the_head_gives_probabilities_and_the_hosts_filters_choose_among_them(with_head, dataset):
    users, seen = [7, 3, 12], dataset.get_raw_interactions()
    full = with_head.recommend(users, dataset, k=1000, filter_viewed=False)
    assert np.exp(full.score).groupby(full.user_id).sum().tolist() == pytest.approx([1] * 3, abs=1e-4)
    assert len(full.query("rank == 1").merge(seen).drop_duplicates("user_id")) == 3  # each user's own POI
    items = full.item_id.unique()[::2]
    found = with_head.recommend(users, dataset, k=5, filter_viewed=True, items_to_recommend=items)
    allowed = full[full.item_id.isin(items)].merge(seen, "left", ["user_id", "item_id"]).query("weight != weight")
    columns = ["user_id", "item_id", "score"]
    pd.testing.assert_frame_equal(
        found[columns], allowed.groupby("user_id").head(5)[columns].reset_index(drop=True), atol=1e-4
    )


def test_a_loaded_head_recommends_the_same_and_trains_on(with_head, dataset):
    loaded = SASRecModel.loads(with_head.dumps())
    assert loaded.torch_model.head.returns.num_heads == 2
    pd.testing.assert_frame_equal(recommend(loaded, dataset), recommend(with_head, dataset))
    loaded.fit_partial(dataset, min_epochs=1, max_epochs=1)
    assert not torch.equal(loaded.torch_model.head.features, with_head.torch_model.head.features)


@pytest.mark.parametrize("columns", [None, ("latitude", "longitude")])
def test_the_head_needs_no_coordinates(checkins, columns):
    dataset = hold_out(checkins.assign(latitude=checkins.latitude.mask(checkins.item_id % 4 == 0)))[0]
    assert np.isfinite(recommend(next_poi_sasrec(columns, **SMALL).fit(dataset), dataset).score).sum() == 100
