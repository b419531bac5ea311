"""Every module under the rest of PyTorch: compile, autocast, checkpointing, copies and DistributedDataParallel."""

import copy
import pickle
import sys

import pytest
import torch
from torch import distributed, nn
from torch.utils.checkpoint import checkpoint

import fastpoi.nn
from fastpoi import Trajectory
from tests.nn.batches import SIZE, draw_batch, results, shaken
from tests.ops.cpu_cases import assert_near

LOSSES = ["BinaryCrossEntropyLoss", "BPRLoss", "BPRMaxLoss", "ImportanceWeightedLoss", "SampledSoftmaxLoss"]
PLACES = torch.tensor([35.68, 139.76], dtype=torch.float64) + torch.linspace(-0.01, 0.01, 40).view(20, 2)


class Model(nn.Module):
    """A user's model with one of our modules in it."""

    def __init__(self, kind, dropout=0.0):
        super().__init__()
        self.kind, self.stem = kind, nn.Linear(SIZE, SIZE)
        arguments = {
            "RelationBias": (2,),
            "RelationAttention": (SIZE, 2, dropout),
            "IntervalEncoderLayer": (SIZE, 2, 20, dropout),
            "GeographyEncoder": (SIZE, 17, 3, 1),
            "CatalogueScorer": (PLACES,),
            "CandidateMatching": (PLACES, 19),
            "IntervalTables": (SIZE, 30, 19, dropout),
            "ReturnHead": (SIZE, 2, 1, 4, dropout),
        }
        self.part = shaken(getattr(fastpoi.nn, kind)(*arguments.get(kind, ())))
        self.table = nn.Parameter(torch.randn(20, SIZE)) if kind in ("CatalogueScorer", "CandidateMatching") else None
        self.attention = fastpoi.nn.RelationAttention(SIZE, 2) if kind == "IntervalTables" else None

    def forward(self, x, times, coords, mask):
        x = self.stem(x)
        if self.kind == "RelationBias":
            return self.part(Trajectory(times, coords, mask)) + (x @ x.mT)[:, None]
        if self.kind == "GeographyEncoder":
            return x + self.part(coords, mask)
        if self.kind == "CatalogueScorer":
            return self.part(x, self.table, torch.stack([times % 20, times % 7], -1), anchors=coords)
        if self.kind == "CandidateMatching":
            return self.part(x, Trajectory(times, coords, mask), self.table, torch.stack([times % 20, times % 7], -1))
        if self.kind == "IntervalTables":
            trajectory = Trajectory(times, coords, mask)
            return self.attention(x, trajectory, tables=self.part(trajectory), attn_mask=x @ x.mT)
        if self.kind == "ImportanceWeightedLoss":
            return self.part(x[..., 0], x[..., 1:3], x[..., 4:6], mask)
        if self.kind == "ReturnHead":
            (batch, n), pois = times.shape, times.flatten() % 3
            packed = Trajectory.packed(times.flatten(), coords.flatten(0, 1), torch.arange(batch + 1) * n, n)
            return self.part(x.flatten(0, 1), packed, pois.expand(2, 1, -1), pois, pois.where(mask.flatten(), -1))
        if self.kind == "SampledSoftmaxLoss":
            return self.part(
                x[..., 0], x[..., 1:3], x[..., 3], x[..., 4:6], (times % 3)[..., None] == torch.arange(2), mask
            )
        if self.kind in LOSSES:
            return self.part(x[..., 0], x[..., 1:], mask)
        return self.part(x, Trajectory(times, coords, mask))


SAMPLING = ("NearestSampler", "NegativeSampler", "NextPOIHead")  # they work on the CPU, and have tests of their own
every_module = pytest.mark.parametrize("kind", [name for name in fastpoi.nn.__all__ if name not in SAMPLING])


def inputs(batch=3, n=7, dtype=torch.float32):
    x, visits = draw_batch(batch, n)
    return x.to(dtype), visits.times, visits.coords, visits.mask


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@every_module
def test_one_full_graph_serves_every_batch_size_and_length(kind, fresh_compiler):
    model = Model(kind)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for shape, stance in (((5, 7), "default"), ((4, 19), "fail_on_recompile"), ((9, 3), "fail_on_recompile")):
        given = inputs(*shape)
        for tensor in given:
            torch._dynamo.mark_dynamic(tensor, [0, 1])
        with torch.compiler.set_stance(stance):
            assert_near(results(model, compiled(*given)), results(model, model(*given)))


def test_inductor_compiles_a_layer_that_is_handed_its_trajectory(fresh_compiler):
    layer = shaken(fastpoi.nn.IntervalEncoderLayer(SIZE, 2, 20, 0.0, norm_first=True))
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for shape, stance in (((4, 7), "default"), ((9, 19), "fail_on_recompile")):
        x, visits = draw_batch(*shape)
        given = x, visits.trajectory("cpu")
        with torch.compiler.set_stance(stance):
            assert_near(results(layer, compiled(*given)), results(layer, layer(*given)))


def test_a_compiled_step_draws_new_negatives_each_time(fresh_compiler):
    sampler = fastpoi.nn.NegativeSampler(PLACES, torch.ones(20))
    step = torch.compile(lambda anchors: sampler(anchors + 1, 50)[0] * 2, backend="aot_eager")
    assert not torch.equal(step(torch.arange(3)), step(torch.arange(3)))


@every_module
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_stays_near_float32(kind, dtype):
    model, given = Model(kind), inputs()
    with torch.autocast("cpu", dtype):
        out = model(*given)
    assert_near(results(model, out), results(model, model(*given)), 30 * torch.finfo(dtype).eps)


@every_module
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_a_cast_module_keeps_times_and_places_precise(kind, dtype):
    model, (x, *rest) = Model(kind), inputs()
    cast = copy.deepcopy(model).to(dtype)
    tolerance = max(30 * torch.finfo(dtype).eps, 1e-4)
    assert_near(results(cast, cast(x.to(dtype), *rest)), results(model, model(x, *rest)), tolerance)


@every_module
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_dropout(kind, reentrant):
    model, (x, *rest) = Model(kind, 0.3), inputs()
    found = []
    for run in (model, lambda *given: checkpoint(model, *given, use_reentrant=reentrant)):
        torch.manual_seed(1)
        model.zero_grad()
        run(x.requires_grad_(), *rest).square().sum().backward()
        found.append({name: parameter.grad for name, parameter in model.named_parameters()})
    assert_near(*found, 0)


@every_module
def test_inference_mode_gives_the_same_and_training_can_follow(kind):
    model, given = Model(kind), inputs()
    with torch.inference_mode():
        out = model(*given)
    assert torch.equal(results(model, model(*given))["out"], out)


@every_module
def test_copies_and_checkpoints_give_the_same(kind):
    model, loaded, given = Model(kind), Model(kind), inputs()
    loaded.load_state_dict(model.state_dict())
    for other in (loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_near(results(other, other(*given)), results(model, model(*given)), 0)


@every_module
def test_a_module_moves_to_another_device_whole(kind):
    model, given = Model(kind).to("meta"), [x.to("meta") for x in inputs()]
    if kind != "GeographyEncoder":  # its distinct tiles depend on values, which this device lacks
        with torch.device("meta"):
            assert model(*given).is_meta
    assert all(x.is_meta for x in (*model.parameters(), *model.buffers()))


@every_module
def test_gradients_suit_clipping_and_fused_adam(kind):
    model, given = Model(kind), inputs()
    optimizer, before = torch.optim.Adam(model.parameters(), fused=True), model(*given).square().sum()
    before.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
    optimizer.step()
    assert model(*given).square().sum() < before


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.models = nn.ModuleList(Model(kind) for kind in every_module.args[1])
        self.time_alone = Model("IntervalEncoderLayer")
        self.sampler = fastpoi.nn.NegativeSampler(PLACES, torch.ones(20))

    def forward(self, x, times, coords, mask):
        outs = [model(x, times, coords, mask) for model in self.models] + [self.time_alone(x, times, None, mask)]
        return sum(out.square().mean() for out in outs)


def train_as_rank(rank, store):
    distributed.init_process_group("gloo", store=distributed.FileStore(store, 2), rank=rank, world_size=2)
    torch.manual_seed(0)
    model = Everything()
    alone, parallel = copy.deepcopy(model), nn.parallel.DistributedDataParallel(model)
    # The second step is the one that fails if a weight got no gradient in the first.
    for _ in range(2):
        batches = inputs(3, 7), inputs(2, 9)
        parallel(*batches[rank]).backward()
        (sum(alone(*batch) for batch in batches) / 2).backward()
    assert_near(*({name: p.grad for name, p in m.named_parameters()} for m in (model, alone)))
    distributed.destroy_process_group()


def test_two_ranks_average_their_gradients(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.multiprocessing.spawn(train_as_rank, (str(tmp_path / "store"),), nprocs=2)
