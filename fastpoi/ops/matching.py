"""STAN's candidate matching: inner products with each past check-in, weighted by distance and time, and summed."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fastpoi.ops.backend import choose_backend
from fastpoi.ops.catalogue import row_chunks
from fastpoi.ops.curves import arc_km
from fastpoi.ops.operator import FusedOp, launcher
from fastpoi.ops.relation import Relation, make_relation
from fastpoi.ops.relation_reference import padded_groups
from fastpoi.ops.trajectory import DAY, DAY_SECONDS, SECOND, Trajectory, X, Z


class Matching(NamedTuple):
    values: Tensor  # [T, d] for each slot, padded or not; zero at padding
    table: Tensor  # [any, d]
    rows: Tensor  # [T, C] of the table, for each slot's candidates
    ids: Tensor  # [T, C] of the points
    points: Tensor  # [3, P] unit vectors
    relation: Relation  # with flat planes, as if packed
    backend: str


def open_matching(
    values: Tensor,
    table: Tensor,
    rows: Tensor,
    ids: Tensor,
    points: Tensor,
    trajectory: Trajectory,
    query_trajectory: Trajectory | None,
) -> Matching:
    """Check the arguments. `values`, `rows` and `ids` have the trajectory's shape, and one more dimension."""
    wide = torch.promote_types(torch.promote_types(values.dtype, table.dtype), torch.float32)
    relation = make_relation(trajectory, query_trajectory, None, None, None, 1, wide)
    if not trajectory.has_coords:
        raise ValueError("trajectory has no coords, and matching measures distances; pass coords")
    if query_trajectory is not None and query_trajectory.shape != trajectory.shape:
        raise ValueError(f"query_trajectory is {query_trajectory}; give it the shape of the trajectory, {trajectory}")
    if table.dim() != 2 or table.shape[1] != values.shape[-1] or table.device != values.device:
        raise ValueError(
            f"table is {list(table.shape)} on {table.device}; expected [P, {values.shape[-1]}] on {values.device}"
        )
    for name, given in (("ids", ids), ("rows", rows)):
        expected = [*trajectory.shape, *ids.shape[-1:]]
        if (given.dtype, list(given.shape), given.device) != (torch.int64, expected, values.device):
            raise ValueError(f"{name} is {given.dtype} {list(given.shape)}; expected int64 {expected} beside hidden")
    queries, keys = (planes.flatten(1)[:, None] for planes in (relation.query_planes, relation.key_planes))
    relation = relation._replace(query_planes=queries, key_planes=keys, packed=True)
    flat = values.flatten(0, -2).to(wide), table.to(wide), rows.flatten(0, -2), ids.flatten(0, -2)
    return Matching(*flat, points, relation, choose_backend("auto", values.device, wide, ("cpp",)))


def _groups(call: Matching) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
    """Sequences of about one length: slots [G, n] padded with T, values, places [3, G, n] and seconds [G, n, n]."""
    for _, slots, _ in padded_groups(call.relation):
        own = call.relation.take(slots, slots)
        queries, keys = own.query_planes.to(call.values.dtype)[..., None], own.key_planes.to(call.values.dtype)
        seconds = (queries[DAY] - keys[DAY, :, None]) * DAY_SECONDS + (queries[SECOND] - keys[SECOND, :, None])
        yield slots, functional.pad(call.values, (0, 0, 0, 1))[slots], keys[X : Z + 1], seconds.abs()


def _reference(call: Matching) -> Tensor:
    """It holds [G, n, C, n] tensors."""
    total = call.ids.shape[0]
    out = call.values.new_zeros(total + 1, call.ids.shape[1], 3)
    for slots, values, places, seconds in _groups(call) if total else ():
        own = slots.clamp(max=total - 1)
        vectors = functional.embedding(call.rows[own], call.table)
        scores = (vectors.flatten(1, 2) @ values.mT).to(out.dtype).unflatten(1, vectors.shape[1:3])
        scores = scores.where((slots[:, :, None] >= slots[:, None])[:, :, None], 0)
        km = arc_km(call.points[:, call.ids[own], None].to(places.dtype), places[:, :, None, None])
        sums = (scores * km).sum(-1), (scores * seconds[:, :, None]).sum(-1), scores.sum(-1)
        out = out.index_put((slots,), torch.stack(sums, -1))
    return out[:-1].permute(2, 0, 1)


# [3, T, C]: the sums over j <= i of table[rows[i, c]] . values[j], times km(ids[i, c], j), their gap, and 1.
matching_sums = FusedOp(
    "matching", Matching, _reference, lambda call: [call.values.new_empty(3, *call.ids.shape)], ("values", "table")
)


@torch.no_grad()
def match_catalogue(call: Matching, asking: Tensor, slopes: Tensor) -> Tensor:
    """[Q, P]: `slopes` [3] times those sums, for the slots `asking`, in order, and every row of the table and point."""
    relation, dtype, starts = call.relation, call.values.dtype, call.relation.key_spans[:, 0].contiguous()
    first = starts[torch.searchsorted(starts, asking, right=True) - 1]
    slots = first[:, None] + torch.arange(relation.key_length, device=asking.device)
    seen, slots = slots <= asking[:, None], slots.minimum(asking[:, None])
    own, keys = relation.query_planes[:, 0, asking, None].to(dtype), relation.key_planes[:, 0].to(dtype)
    seconds = ((own[DAY] - keys[DAY, slots]) * DAY_SECONDS + (own[SECOND] - keys[SECOND, slots])).abs()
    # The terms that do not depend on the candidate's place make one vector for each query.
    weights = (slopes[1] * seconds + slopes[2]).to(dtype) * seen
    queries = (
        functional.embedding_bag(slots, call.values, mode="sum", per_sample_weights=weights)
        if len(asking)
        else call.values[:0]
    )
    out = call.values.new_empty(len(asking), len(call.table))
    if call.backend == "cpp":
        launcher("cpp", "matching", "match_catalogue")(call, asking.contiguous(), out)
    else:
        _by_distance(call, asking, first, out)
    return out.mul_(slopes[0]).addmm_(queries, call.table.T)


def _by_distance(call: Matching, asking: Tensor, first: Tensor, out: Tensor) -> None:
    """A sequence and a stretch of POIs at a time. Its queries share one running sum."""
    places = call.relation.key_planes[X : Z + 1, 0, :, None].to(out.dtype)
    for start in first.unique().tolist():
        rows = (first == start).nonzero()[:, 0]
        own = slice(start, int(asking[rows[-1]]) + 1)
        for pois in row_chunks(len(call.table), own.stop - start):
            scores = (call.values[own] @ call.table[pois].T) * arc_km(
                places[:, own], call.points[:, None, pois].to(out.dtype)
            )
            out[rows, pois] = scores.cumsum(0)[asking[rows] - start]
