"""Each published model against its formulas in float64, one history at a time, with a vector for every pair."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional

import fastpoi
from fastpoi import Config, InputError
from fastpoi.data.batches import training_windows
from fastpoi.nn.geography import quadkeys
from tests.cities import PUBLISHED, asked, random_model, small_corpus
from tests.ops.oracle import haversine_km
from tests.training.runs import train


class Formulas:
    """A model's own head, for the corpus's `rows` as one history. Each method gives scores [n, P]."""

    def __init__(self, model, rows, table):
        self.w = {name: weight.detach().double().requires_grad_() for name, weight in model.named_parameters()}
        self.model, self.config, corpus = model, model.config, model.corpus
        self.table, self.first_extra = table, 1 + corpus.pois
        self.vectors, self.pois = table[1 : self.first_extra], torch.tensor(corpus.poi[rows]).long()
        self.places, self.n, self.user = torch.tensor(corpus.poi_coords), len(rows), corpus.user_of(rows[:1])[0]
        self.times, self.next_times = torch.tensor(corpus.time[rows]), torch.tensor(corpus.time[rows + 1])
        self.hours = (self.times // 60 + torch.tensor(corpus.utc_offset_minutes[rows]) + 3 * 1440) // 60 % 168
        self.gaps = (self.times[:, None] - self.times).abs()
        self.km = haversine_km(self.places[self.pois, None], self.places)

    def linear(self, name, x):
        return x @ self.w[f"{name}.weight"].T + self.w.get(f"{name}.bias", 0)

    def norm(self, name, x):
        return functional.layer_norm(x, x.shape[-1:], self.w[f"{name}.weight"], self.w[f"{name}.bias"])

    def layer(self, name, x, norm_first, heads=1, causal=True, keys=0, values=0):
        def attend(x):
            q, k, v = (
                x @ self.w[f"{name}.self_attn.in_proj_weight"].T + self.w[f"{name}.self_attn.in_proj_bias"]
            ).chunk(3, -1)
            q, k, v = (
                y.unflatten(-1, (heads, -1))
                for y in (q[..., None, :], k[..., None, :, :] + keys, v[..., None, :, :] + values)
            )
            scores = (q * k).sum(-1) / math.sqrt(q.shape[-1])
            if causal:
                scores = scores + torch.full((self.n, self.n), -torch.inf).triu(1)[..., None]
            return self.linear(f"{name}.self_attn.out_proj", (scores.softmax(-2)[..., None] * v).sum(-3).flatten(-2))

        def feed(x):
            return self.linear(f"{name}.linear2", self.linear(f"{name}.linear1", x).relu())

        for number, block in enumerate((attend, feed), 1):
            own = f"{name}.norm{number}"
            x = x + block(self.norm(own, x)) if norm_first else self.norm(own, x + block(x))
        return x

    def stack(self, x, norm_first, **tables):
        for number in range(self.config.layers):
            x = self.layer(f"layers.{number}", x, norm_first, self.config.heads, **tables)
        return x

    def sasrec(self):
        x = self.vectors[self.pois] * math.sqrt(self.config.dim) + self.w["positions"][: self.n]
        return self.norm("norm", self.stack(x, True)) @ self.vectors.T

    def tisasrec(self):
        steps = self.times.diff().tolist()
        units = torch.tensor([min([gap for gap in steps[:i] if gap], default=1) for i in range(self.n)])
        row = (self.gaps // units[:, None]).clamp(max=self.config.max_interval)
        assert len(row.unique()) > 10 and row.max() == self.config.max_interval
        tables = {
            own: self.w[f"tables.{own}"][row] + self.w[f"tables.position_{own}"][: self.n] for own in ("keys", "values")
        }
        x = self.stack(self.vectors[self.pois] * math.sqrt(self.config.dim), True, **tables)
        return self.norm("norm", x) @ self.vectors.T

    def stan(self):
        x = self.vectors[self.pois] + self.table[self.first_extra + self.user] + self.w["hours"][self.hours]
        q, k, v = self.linear("project", x).chunk(3, -1)
        scores, own = q @ k.T + torch.full((self.n, self.n), -torch.inf).triu(1), self.model.intervals
        shares = self.gaps / own.longest_seconds, self.km[:, self.pois] / own.farthest_km
        for share, (lower, upper) in zip(shares, self.w["intervals.bounds"][:, 0], strict=True):
            share = share.clamp(max=1)[..., None]
            scores = scores + (lower * (1 - share) + upper * share).sum(-1) / math.sqrt(self.config.dim)
        hidden, (a, b, c), own = scores.softmax(-1) @ v, self.w["matching.slopes"], self.model.matching
        gaps = (self.next_times if self.config.target_time else self.times)[:, None, None] - self.times[:, None]
        terms = (hidden @ self.vectors.T) * (a * self.km / own.reach_km + b * gaps / own.reach_seconds + c)
        return (self.w["matching.slot_weights"][: self.n].expand(self.n, -1).tril()[..., None] * terms).sum(1)

    def geosan(self):
        keys = [np.base_repr(tile, 4).zfill(17) for tile in quadkeys(self.places, 17).tolist()]
        x = self.w["geography.grams"][torch.tensor([[int(key[i : i + 6], 4) for i in range(12)] for key in keys])]
        x = x + self.w["geography.positions"]
        for number in range(2):
            x = self.layer(f"geography.layers.{number}", x, False, causal=False)
        joined = torch.cat([self.vectors, x.mean(1) / math.sqrt(self.config.dim)], 1)
        x = joined[self.pois] * math.sqrt(2 * self.config.dim) + self.w["positions"][: self.n]
        return self.stack(x, False) @ joined.T

    def flashback(self):
        corpus, half = self.model.corpus, self.config.dim // 2
        inputs = (
            self.table[self.first_extra + corpus.users + self.pois]
            * torch.tensor(corpus.poi_counts > 0)[self.pois, None]
        )
        states = [inputs.new_zeros(half)]
        for x in inputs:
            mixed = self.w["rnn.weight_ih_l0"] @ x + self.w["rnn.weight_hh_l0"] @ states[-1]
            states.append((mixed + self.w["rnn.bias_ih_l0"] + self.w["rnn.bias_hh_l0"]).tanh())
        days = self.gaps.double() / 86_400
        weights = (
            (1 + (2 * math.pi * days).cos())
            / 2
            * (-0.1 * days - self.km[:, self.pois] / self.config.flashback_km).exp()
        )
        average = weights.tril() @ torch.stack(states[1:]) / weights.tril().sum(1, keepdim=True)
        user = self.table[self.first_extra + self.user][half + 1 :].expand(self.n, -1)
        return torch.cat([average, user], 1) @ self.vectors[:, :-1].T + self.vectors[:, -1]


def published_loss(name, scores, ids, log_q, trained):
    if name in ("sasrec", "flashback"):
        return functional.cross_entropy(scores.where(trained, -torch.inf), ids[:, 0], reduction="sum")
    scores = scores.gather(1, ids)
    own, others = scores[:, 0], scores[:, 1:]
    if name == "stan":  # a negative that is the target counts for it
        return -(scores.softmax(1) * (ids == ids[:, :1])).sum(1).log().sum()
    if name == "tisasrec":
        return (functional.softplus(-own) + functional.softplus(others[:, 0])).sum()
    return (functional.softplus(-own) + ((others - log_q[:, 1:]).softmax(1) * functional.softplus(others)).sum(1)).sum()


SETTINGS = {
    "sasrec": {"heads": 2},
    "tisasrec": {"heads": 2, "negatives": 1, "max_interval": 40},
    "geosan": {"nearest": 30, "power": 1},
    "flashback": {"flashback_km": 2},
}
cases = pytest.mark.parametrize(("name", "told"), [*((name, False) for name in PUBLISHED), ("stan", True)])


@cases
def test_the_loss_and_its_gradients_follow_the_formulas(name, told):
    model, corpus = random_model(name, target_time=told, **SETTINGS.get(name, {})), small_corpus()
    starts = corpus.user_offsets[:-1][corpus.training_counts > 22][:2]
    batch = model.prepare(
        training_windows(corpus, starts, starts + np.array([20, 13]), told), torch.Generator().manual_seed(0)
    )
    table = model.embedding.weight
    loss = model.losses(batch, table[batch["rows"]])["total"]
    found = dict(zip(dict(model.named_parameters()), torch.autograd.grad(loss, model.parameters()), strict=True))

    wide, trained = table.detach().double().requires_grad_(), torch.tensor(corpus.poi_counts > 0)
    forms = [Formulas(model, start + np.arange(n), wide) for start, n in zip(starts, (20, 13), strict=True)]
    forms[1].w = weights = forms[0].w | {"head.embedding.weight": wide}
    scores = torch.cat([getattr(own, name)() for own in forms])
    wanted = published_loss(name, scores, batch["candidates"], batch.get("log_weights"), trained)
    assert loss.item() == pytest.approx(wanted.item(), rel=1e-4)
    for key, grad in zip(weights, torch.autograd.grad(wanted, list(weights.values())), strict=True):
        assert grad[1:].any() or key == "intervals.bounds", key
        rows = slice(key == "head.embedding.weight", None)  # row 0 is never updated
        torch.testing.assert_close(
            found[key][rows].double(), grad[rows], rtol=0, atol=1e-3 * grad.abs().max() + 1e-5, msg=key
        )


@cases
def test_predictions_follow_the_formulas(name, told):
    model, corpus = random_model(name, target_time=told, **SETTINGS.get(name, {})), small_corpus()
    targets = corpus.test[corpus.training_counts > 24][:3]
    sequences = asked(corpus, targets, told)
    with torch.no_grad():
        found = model.predict(sequences, model.prepare(sequences), model.catalogue()).dense()
        forms = [Formulas(model, np.arange(row - 24, row), model.embedding.filled().double()) for row in targets]
        wanted = torch.stack([getattr(own, name)()[-1] for own in forms])
    torch.testing.assert_close(found.double(), wanted, rtol=0, atol=3e-4 * wanted.abs().max())


def test_geosan_draws_around_the_target():
    model, corpus = random_model("geosan", nearest=6), small_corpus()
    starts = corpus.user_offsets[:-1][corpus.training_counts > 22]
    ids = model.prepare(training_windows(corpus, starts, starts + 20), torch.Generator())["candidates"]
    places = torch.tensor(corpus.poi_coords)
    km = haversine_km(places[ids[:, :1]], places).where(torch.tensor(corpus.poi_counts > 0), torch.inf)
    assert (km.gather(1, ids) <= km.kthvalue(7, keepdim=True).values + 1e-9).all() and (ids[:, 1:] != ids[:, :1]).all()


@pytest.mark.parametrize("head", ["own", "next-poi"])
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_model_learns_and_serves_with_either_head(name, head, city, tmp_path):
    trained = train(city, tmp_path, model=name, head=head, epochs=4)
    run = fastpoi.load(tmp_path)
    assert run.history[-1]["poi_loss"] < run.history[0]["poi_loss"] and run.config == trained.config
    fresh = city[city["user"] == city["user"][0]].tail(5).assign(user="new")
    assert len(run.recommend(history=fresh.assign(poi=["unknown", *fresh["poi"][1:]]), k=4)) == 4
    scores = run.recommend(city["user"][0], k=120, min_visitors=1)["score"]
    assert (np.exp(scores).sum() == pytest.approx(1, abs=1e-3)) == (head == "next-poi")
    assert fastpoi.compare(run)["name"][0] == name + " head=next-poi" * (head != "own")


def test_the_head_brings_its_own_defaults_and_given_settings_win():
    config = Config(model="tisasrec", head="Next-POI", negatives=7)
    assert (config.loss, config.exclude, config.negatives, config.context) == ("softmax", "none", 7, 100)
    for settings in ({"head": "other"}, {"return_heads": 2, "loss": "softmax"}, {"head": "next-poi", "loss": "bce"}):
        with pytest.raises(InputError, match="head"):
            Config(model="sasrec", **settings)


@pytest.mark.parametrize("model", [{}, {"model": "stan", "head": "next-poi"}])
def test_targets_are_weighted_only_where_each_user_has_one(model):
    assert Config(**model).balance == Config(**model, protocol=" Last").balance == 0.5
    for protocol in ("time", "trajectory", "given"):
        config = Config(**model, protocol=protocol, loss="full-softmax")
        assert (config.balance, config.crowd) == (0, False)
    assert Config(**model, protocol="time", balance=0.3).balance == 0.3
