"""What a kernel is compiled for, and the table of launch settings. Nothing here depends on a length or a batch size."""

from typing import NamedTuple

# Up to here, the arc is the chord times a line in its square, to 0.0004%.
NEAR_KM = 1650.0


class Tiling(NamedTuple):
    own: int  # slots that one program owns: the rows of its tiles
    step: int  # slots of the other side that it visits at a time: the columns
    warps: int
    stages: int

    @property
    def options(self) -> dict[str, int]:
        # Fusing multiplications with additions is Triton's default only up to 3.9.
        return {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": True}


class Plan(NamedTuple):
    """The one compile-time argument of every kernel. A feature that is off leaves no instruction behind."""

    knots: tuple[int, ...]  # of the time, distance, daily and steps curves; 0 without one
    far: bool  # the distance curve reaches past NEAR_KM
    softmax: bool = False  # the bias feeds a softmax, which ignores a constant
    causal: bool = False
    dropout: bool = False
    masked: int = 0  # 1 with an additive mask, and 2 with its gradient too
    size: int = 0  # head size
    width: int = 0  # head size, padded to what the tensor cores take
    vector: int = 1  # elements to which every row of q, k and v is aligned
    flags: int = 0  # of the return head
    precision: str = "tf32"  # of float32 products
    own: int = 0  # from the Tiling
    step: int = 0


# One table serves every chip, so it fits the 99 KB of shared memory of the smallest. A row is for up to so many
# bytes an element, head width and demand, and has the tilings of the forward, query and key gradient kernels.
# The first that fits is taken. bench/gpu_compile.py shows the effect of a change.
_ATTENTION_TILINGS = (
    (2, 64, 1, (Tiling(64, 64, 4, 2), Tiling(64, 32, 4, 2), Tiling(64, 32, 4, 2))),
    (2, 64, 3, (Tiling(64, 32, 4, 2), Tiling(64, 32, 4, 2), Tiling(64, 32, 4, 2))),
    (2, 64, 6, (Tiling(64, 32, 4, 2), Tiling(64, 16, 4, 2), Tiling(64, 16, 4, 2))),
    (2, 64, 8, (Tiling(64, 16, 4, 2), Tiling(128, 16, 8, 1), Tiling(64, 16, 4, 2))),
    (2, 128, 8, (Tiling(128, 32, 8, 2), Tiling(128, 16, 8, 2), Tiling(128, 16, 8, 2))),
    (2, 256, 8, (Tiling(64, 16, 4, 2), Tiling(64, 16, 8, 1), Tiling(64, 16, 8, 1))),
    (4, 64, 8, (Tiling(64, 32, 4, 2), Tiling(64, 16, 4, 1), Tiling(64, 16, 4, 1))),
    (4, 128, 8, (Tiling(32, 16, 4, 1), Tiling(32, 16, 4, 1), Tiling(32, 16, 4, 1))),
    (4, 256, 8, (Tiling(16, 16, 4, 1), Tiling(16, 16, 4, 1), Tiling(16, 16, 4, 1))),
)
BIAS_TILING = Tiling(128, 16, 4, 1)
CATALOGUE_TILING = Tiling(16, 64, 4, 1)
CROSS_ENTROPY_TILINGS = Tiling(64, 32, 4, 1), Tiling(32, 64, 4, 1)  # for the queries' and the table's gradients
ROWS_TILING = Tiling(32, 64, 4, 1)


def returns_tiling(plan: Plan) -> Tiling:
    return Tiling(64, 32 if plan.width <= 32 else 16, 4, 1) if plan.width <= 64 else Tiling(16, 16, 4, 1)


def attention_tilings(plan: Plan, element_bytes: int) -> tuple[Tiling, Tiling, Tiling]:
    """The widest tiles that the registers hold. Demand counts the features that need registers."""
    tables = sum(knots > 2 for knots in plan.knots)
    demand = tables + plan.far + plan.dropout + 3 * (plan.masked > 0 or plan.vector * element_bytes < 16)
    return next(
        tilings
        for most_bytes, most_width, most_demand, tilings in _ATTENTION_TILINGS
        if element_bytes <= most_bytes and plan.width <= most_width and demand <= most_demand
    )
