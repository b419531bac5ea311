"""A user's own encoder."""

import ast
import runpy
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import fastpoi
from fastpoi import InputError
from fastpoi.nn import IntervalEncoderLayer
from fastpoi.plots import plot_run
from tests.cities import SMALL, Recurrent
from tests.training.runs import differences, train

DIM = SMALL["dim"]


class Written(nn.Module):
    def __init__(self, function, part=None):
        super().__init__()
        self.function, self.part, self.gate = function, part, nn.Parameter(torch.zeros(()))

    def forward(self, x, trajectory):
        return self.function(self, x, trajectory)


def transformer(causal):
    def run(self, x, trajectory):
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1]).isinf() if causal else None
        return self.part(x, mask, ~trajectory.mask)

    return Written(run, nn.TransformerEncoderLayer(DIM, 2, 16, batch_first=True))


def test_it_trains_resumes_loads_and_plots_and_the_callers_encoder_is_left_alone(city, tmp_path):
    encoder = Recurrent()
    initial = encoder.gru.weight_hh_l0.clone()
    whole = train(city, tmp_path / "whole", model=encoder, epochs=2)
    train(city, tmp_path / "parts", model=encoder, epochs=1)
    train(city, tmp_path / "parts", model=Recurrent(), epochs=2, resume=True)
    assert not differences(tmp_path / "parts", tmp_path / "whole")
    assert torch.equal(encoder.gru.weight_hh_l0, initial) and not torch.equal(
        whole.model.encoder.gru.weight_hh_l0, initial
    )
    loaded = fastpoi.load(tmp_path / "whole", model=Recurrent())
    assert loaded.recommend().equals(whole.recommend()) and loaded.evaluate()["model_name"] == "custom"
    assert len(plot_run(loaded) + plot_run(loaded, city["user"][0])) == 3
    for model, cause in ((None, "model=MyEncoder"), (Recurrent(num_layers=2), "not the one")):
        with pytest.raises(InputError, match=cause):
            fastpoi.load(tmp_path / "whole", model=model)
        with pytest.raises(InputError, match=cause):
            train(city, tmp_path / "whole", model=model, epochs=3, resume=True)


def test_a_run_of_a_named_model_takes_no_encoder(run):
    with pytest.raises(InputError, match="takes no encoder"):
        fastpoi.load(run.folder.path, model=Recurrent())


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (lambda: transformer(causal=True), {"target_time": True}),
        (lambda: IntervalEncoderLayer(DIM, 2, 16), {"refit": True}),
        (lambda: Recurrent(num_layers=2, dropout=0.5).requires_grad_(False).eval(), {"return_heads": 0}),
        (lambda: Written(lambda self, x, _: self.part(x), nn.LazyLinear(DIM)), {"context": 1}),
    ],
)
def test_causal_encoders_are_taken_and_a_user_scores_alike_in_any_batch(make, settings, city, tmp_path):
    run = train(city, tmp_path, model=make(), epochs=1, **settings)
    user, at = city["user"][0], "2026-01-01" if run.config.target_time else None
    alone, together = run.recommend(user, at=at), run.recommend(at=at).query("user == @user")
    assert alone["score"].tolist() == pytest.approx(together["score"].tolist(), abs=1e-4)
    assert plot_run(run, user, at=at)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Recurrent(bidirectional=True),
        lambda: Recurrent(batch_first=False),
        lambda: transformer(causal=False),
        lambda: IntervalEncoderLayer(DIM, 2, 16, causal=False),
        lambda: Written(lambda self, x, _: self.part(x.mT).mT, nn.BatchNorm1d(DIM)),
        lambda: Written(lambda self, x, _: self.part(x.mT).mT, nn.Conv1d(DIM, DIM, 3, padding=1)),
        lambda: Written(lambda self, x, _: x + self.gate * x.flip(1)),
        lambda: Written(lambda self, x, path: x + path.planes[1].roll(-1, 1)[..., None] / 1e5),
        lambda: Written(lambda self, x, path: x + path.mask.sum(1)[:, None, None]),
    ],
)
def test_an_encoder_that_sees_the_future_is_refused(make, city, tmp_path):
    with pytest.raises(ValueError, match="sees the future"):
        train(city, tmp_path / "run", model=make())
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("model", "cause"),
    [(Recurrent(DIM + 1), "check dim"), (Written(lambda self, x, _: (x, x)), "a tuple"), (Recurrent, "an instance")],
)
def test_a_misfit_is_named(model, cause, city, tmp_path):
    with pytest.raises(InputError, match=cause):
        train(city, tmp_path, model=model)


def test_the_example_is_short_and_learns(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example"])
    assert len(Path("examples/own_encoder.py").read_text().splitlines()) < 30
    runpy.run_path("examples/own_encoder.py", run_name="__main__")
    mrr = ast.literal_eval(capsys.readouterr().out)
    assert mrr["model"] > 2 * mrr["popular"]
