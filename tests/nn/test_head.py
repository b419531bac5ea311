import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fastpoi import Trajectory
from fastpoi.nn import NextPOIHead

POIS, DIM, LENGTHS = 40, 8, [9, 1, 5, 12]


def make_head(pois=POIS, placed=True, **options):
    """In evaluation mode, with no weight at zero."""
    torch.manual_seed(0)
    coords = torch.tensor([40.7, -74.0]) + 0.05 * torch.randn(pois, 2)
    head = NextPOIHead(
        DIM, coords if placed else None, torch.randint(4, (pois,)), torch.randint(-1, 3, (pois,)), **options
    )
    for weight in head.parameters():
        weight.detach().add_(0.2 * torch.randn_like(weight))
    return head.eval()


def batch(layout="right", lengths=LENGTHS, pois=POIS):
    """Hidden states, POIs, a trajectory and targets. The same check-ins in each layout, with rubbish as padding."""
    torch.manual_seed(1)
    total, n = sum(lengths), max(lengths) + 2
    hidden, (visited, targets) = torch.randn(total, DIM), torch.randint(min(pois, 12), (2, total))
    times = 1_700_000_000 + torch.randint(50_000, (total,)).cumsum(0)
    if layout == "packed":
        return hidden, visited, Trajectory.packed(times, None, torch.tensor([0, *lengths]).cumsum(0), n), targets
    mask = torch.arange(n) < torch.tensor(lengths)[:, None]
    mask = {"right": mask, "left": mask.flip(1), "holes": mask[:, torch.randperm(n)]}[layout]

    def pad(values, rubbish):
        return values.new_full((*mask.shape, *values.shape[1:]), rubbish).index_put((mask,), values)

    return pad(hidden, torch.nan), pad(visited, -5), Trajectory(pad(times, 0), None, mask), pad(targets, 10**9)


def loss_and_gradients(head, hidden, *rest, **options):
    torch.manual_seed(2)
    loss = head(hidden.requires_grad_(), *rest, **options)
    own, *weights = torch.autograd.grad(loss, [hidden, *head.parameters()])
    return loss, own[rest[1].mask], weights


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    st.integers(1, 60),
    st.lists(st.integers(1, 30), min_size=1, max_size=4),
    st.booleans(),
    st.sampled_from([None, 1_800_000_000]),
)
def test_probabilities_sum_to_one_and_topk_is_exact(pois, lengths, placed, at):
    head, inputs = make_head(pois, placed), batch(lengths=lengths, pois=pois)[:3]
    dense = head.log_prob(*inputs, at=at)
    torch.testing.assert_close(dense.exp().sum(1), torch.ones(len(lengths)))
    candidates = torch.randint(pois, (len(lengths), 7))
    torch.testing.assert_close(
        head.log_prob(*inputs, candidates, at=at), dense.gather(1, candidates), atol=1e-4, rtol=0
    )
    for k in {1, pois // 2 + 1, pois}:
        scores, ids = head.topk(*inputs, k, at=at)
        torch.testing.assert_close((scores, dense.gather(1, ids)), (dense.topk(k).values,) * 2, atol=1e-4, rtol=0)
        assert (ids.sort().values.diff() > 0).all()


@pytest.mark.parametrize("layout", ["left", "holes", "packed"])
def test_the_layout_changes_nothing(layout):
    head = make_head()
    found, wanted = (
        (loss_and_gradients(head, *batch(own)), head.topk(*batch(own)[:3], 5)) for own in (layout, "right")
    )
    torch.testing.assert_close(found, wanted, atol=0, rtol=0)


@pytest.mark.parametrize("told", [False, True])
def test_the_loss_of_a_return_is_what_log_prob_says_after_its_prefix(told):
    head, (hidden, pois, _, _) = make_head(), batch("packed", [9])
    times = 1_700_000_000 + 5000 * torch.arange(10)[None]
    targets = torch.full((1, 9), -100)
    targets[0, 5] = pois[2]
    loss = head(hidden[None], pois[None], Trajectory(times[:, :9]), targets, at=times[:, 1:] if told else None)
    prefix = hidden[None, :6], pois[None, :6], Trajectory(times[:, :6])
    torch.testing.assert_close(loss, -head.log_prob(*prefix, pois[None, 2:3], at=times[:, 6] if told else None)[0, 0])


def test_the_loss_is_a_weighted_mean_and_zero_without_targets():
    head, (hidden, pois, trajectory, targets) = make_head(), batch()
    plain, doubled = (
        loss_and_gradients(head, hidden, pois, trajectory, targets, weights=own)[0]
        for own in (None, torch.full(pois.shape, 2.0))
    )
    torch.testing.assert_close(doubled, 2 * plain)
    loss, _, grads = loss_and_gradients(head, hidden, pois, trajectory, torch.full_like(targets, -1))
    assert loss == 0 and not any(grad.any() for grad in grads)


def test_filters_change_no_score_and_local_time_does():
    head, inputs = make_head(), batch()[:3]
    dense, offered = head.log_prob(*inputs), torch.arange(POIS) % 3 > 0
    exclude = torch.cat([dense.topk(3).indices, torch.full((4, 1), -1)], 1)
    scores, ids = head.topk(*inputs, POIS, exclude=exclude, offered=offered, catalogue=head.catalogue())
    wanted = dense.where(offered, -torch.inf).scatter(1, exclude[:, :3], -torch.inf).sort(descending=True).values
    torch.testing.assert_close(scores, wanted, atol=1e-4, rtol=0)
    assert torch.equal(ids < 0, wanted.isinf()) and not torch.allclose(
        head.log_prob(*inputs, utc_offset_minutes=540), dense
    )


@pytest.mark.parametrize("form", ["autocast", "bfloat16", "float64", "compiled", "pickled"])
def test_other_precisions_and_copies_agree(form):
    head, (hidden, *rest) = make_head(), batch()
    wanted = loss_and_gradients(head, hidden, *rest)[0], head.log_prob(hidden, *rest[:2])
    if form in ("bfloat16", "float64"):
        head, hidden = copy.deepcopy(head).to(getattr(torch, form)), hidden.detach().to(getattr(torch, form))
    head = torch.compile(head, backend="aot_eager") if form == "compiled" else pickle.loads(pickle.dumps(head))
    with torch.autocast("cpu", torch.bfloat16, enabled=form == "autocast"):
        hidden = hidden.detach().bfloat16() if form == "autocast" else hidden
        found = loss_and_gradients(head, hidden, *rest)[0], head.log_prob(hidden, *rest[:2])
        assert head.topk(hidden, *rest[:2], 3)[0].isfinite().all()
    tolerance = 0.3 if form in ("autocast", "bfloat16") else 1e-4
    torch.testing.assert_close(found, wanted, atol=tolerance, rtol=0, check_dtype=False)


@pytest.mark.parametrize("counts", [torch.ones(POIS), torch.zeros(POIS)])
def test_plain_adam_learns_both_a_return_and_a_first_visit(counts):
    """Each sequence alternates between two POIs, and then goes to the one that is numbered after its first."""
    torch.manual_seed(0)
    head, embedding, gru = NextPOIHead(16, None, counts), nn.Embedding(POIS, 16), nn.GRU(16, 16, batch_first=True)
    optimizer = torch.optim.Adam(nn.ModuleList([head, embedding, gru]).parameters(), 5e-3)
    trajectory = Trajectory(1_700_000_000 + 3600 * torch.arange(5).expand(64, 5))
    for _ in range(250):
        first, second = torch.randint(10, (64,)), torch.randint(20, POIS, (64,))
        walk = torch.stack([first, second, first, second, first, first + 10], 1)
        optimizer.zero_grad()
        head(gru(embedding(walk[:, :5]))[0], walk[:, :5], trajectory, walk[:, 1:]).backward()
        optimizer.step()
    for n in (4, 5):
        best = head.eval().topk(
            gru(embedding(walk[:, :n]))[0],
            walk[:, :n],
            Trajectory(1_700_000_000 + 3600 * torch.arange(n).expand(64, n)),
            1,
        )[1]
        assert (best[:, 0] == walk[:, n]).float().mean() > 0.9


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda head, h, p, t, y: head(h[..., :3], p, t, y), "hidden is"),
        (lambda head, h, p, t, y: head(h, p + POIS, t, y), "pois has a number"),
        (lambda head, h, p, t, y: head(h, p, t, y + POIS), "targets has a number"),
        (lambda head, h, p, t, y: head(h, p.float(), t, y), "pois is float32"),
        (lambda head, h, p, t, y: head(h, p, t, y[:, 1:]), "targets has shape"),
        (lambda head, h, p, t, y: head(h, p, t.mask, y), "pass Trajectory"),
        (lambda head, h, p, t, y: head.topk(h, p, t, POIS + 1), "k is 41"),
        (lambda head, h, p, t, y: head.topk(*batch(lengths=[3, 0])[:3], 1), "sequence 1 has no check-in"),
        (lambda head, h, p, t, y: head.log_prob(h, p, t, torch.full((4, 1), POIS)), "candidates"),
        (lambda *_: NextPOIHead(4, torch.zeros(3, 2), [1, 1]), "coords has shape"),
        (lambda *_: NextPOIHead(4, torch.full((2, 2), torch.nan), [1, 1]), "latitude"),
        (lambda *_: NextPOIHead(4, None, [1, -1]), "counts"),
        (lambda *_: NextPOIHead(4, None, [1, 1], [0.5, 1]), "categories"),
    ],
)
def test_a_mistake_is_named(call, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        call(make_head(), *batch())


def test_the_full_softmax_loss_is_the_mean_negative_log_probability_that_the_head_predicts():
    """Where no target is a return, and the sequences' own POIs are unknown to training, as are some others."""
    torch.manual_seed(0)
    counts = torch.cat([torch.zeros(12), torch.randint(1, 5, (POIS - 12,))])
    head = NextPOIHead(DIM, torch.randn(POIS, 2) * 0.05, counts, full_softmax=True).eval()
    hidden, pois, trajectory, _ = batch(lengths=[5, 5, 5])
    targets = torch.full_like(pois, -1)
    targets[:, 4] = torch.tensor([12, 20, 39])
    chances = head.log_prob(hidden, pois, trajectory).exp()
    new = 1 - torch.stack([own[visited[:5].unique()].sum() for own, visited in zip(chances, pois, strict=True)])
    expected = new * chances[range(3), targets[:, 4]] / chances[:, 12:].sum(1)
    torch.testing.assert_close(head(hidden, pois, trajectory, targets), -expected.log().mean(), atol=1e-4, rtol=0)
