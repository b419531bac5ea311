"""What a kernel is compiled for. Nothing here depends on a length or a batch size."""

from typing import NamedTuple


class Plan(NamedTuple):
    """The one compile-time argument of every kernel. A feature that is off leaves no instruction behind."""

    own: int  # slots that one program owns: the rows of its tiles
    step: int  # slots of the other side that it visits at a time: the columns
    time_knots: int  # 0 without the curve
    distance_knots: int
    daily_knots: int
    far: bool  # the distance curve reaches past NEAR_KM
    softmax: bool = False  # the bias feeds a softmax, which ignores a constant
    causal: bool = False
    dropout: bool = False
    size: int = 0  # head size
    width: int = 0  # head size, padded to what the tensor cores take
    vector: int = 1  # elements to which every row of q, k and v is aligned
    precision: str = "tf32"  # of float32 products


class Tiling(NamedTuple):
    own: int
    step: int
    warps: int
    stages: int

    @property
    def options(self) -> dict[str, int]:
        # Fusing multiplications with additions is Triton's default only up to 3.9.
        return {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": True}


# Up to here, three terms of the arcsine's series are right to 0.0003%.
NEAR_KM = 2500.0

# (bytes an element, widest head) to the tilings of the forward, query-gradient and key-gradient kernels. One table
# serves every chip, so it fits the 99 KB of shared memory of the smallest. bench/gpu_compile.py shows its effect.
ATTENTION_TILINGS = {
    (2, 64): (Tiling(64, 64, 4, 2), Tiling(64, 32, 4, 2), Tiling(64, 32, 4, 2)),
    (2, 128): (Tiling(64, 32, 4, 2), Tiling(64, 32, 4, 2), Tiling(64, 16, 4, 2)),
    (2, 256): (Tiling(64, 16, 4, 2), Tiling(32, 16, 4, 1), Tiling(32, 16, 4, 1)),
    (4, 64): (Tiling(64, 32, 4, 2), Tiling(64, 16, 4, 1), Tiling(64, 16, 4, 1)),
    (4, 128): (Tiling(32, 16, 4, 1), Tiling(32, 16, 4, 1), Tiling(32, 16, 4, 1)),
    (4, 256): (Tiling(16, 16, 4, 1), Tiling(16, 16, 4, 1), Tiling(16, 16, 4, 1)),
}
BIAS_TILING = Tiling(32, 64, 4, 1)
