"""Compile the Triton kernels for NVIDIA chips without a GPU, and report what the compiler made of them.

    python bench/gpu_compile.py                  # the table in the docs
    python bench/gpu_compile.py --arch 80 --size 128

The real launchers choose every argument and setting; only the launch itself is replaced. Nothing here is a timing.
"""

import argparse
import math
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from fastpoi import Curve, Trajectory, relation_attention, relation_bias
from fastpoi.kernels import launch
from fastpoi.kernels.plan import Tiling
from fastpoi.ops.backend import use_backend
from fastpoi.ops.catalogue import scan_catalogue
from fastpoi.ops.cross_entropy import cross_entropy
from fastpoi.ops.curves import Curves
from fastpoi.ops.returns import ReturnInputs, return_log_share
from fastpoi.ops.rows import row_adam, row_scores, row_sums

SHARED_LIMITS = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}  # bytes a block
_SEARCH_BYTES = 40 * 16  # a loop of so few instructions looks for a sequence, and visits no tile
BIASES = {"none": (0, 0, 0), "2 knots": (2, 2, 0), "16 knots": (16, 16, 0), "16 knots, daily": (16, 16, 24)}


class Call(NamedTuple):
    """A forward and backward pass of an op. Attention with a `size` of 0 stands for the dense bias."""

    dtype: str = "bfloat16"
    size: int = 64
    knots: tuple[int, int, int] = (16, 16, 0)  # time, distance, daily
    far: bool = False
    causal: bool = True
    dropout: bool = False
    tf32: bool = False
    masked: bool = False
    op: str = "attention"  # or returns, catalogue, cross-entropy or rows


class Launch(NamedTuple):
    kernel: Any
    arguments: tuple[Any, ...]
    tiling: Tiling

    @property
    def name(self) -> str:
        return self.kernel.__name__.removesuffix("_kernel").replace("_", " ")


class _Driver:
    """As much of a CUDA driver as Triton asks for before it loads a binary."""

    def __init__(self, arch: int) -> None:
        self.arch = arch

    def get_current_device(self) -> int:
        return self.arch  # Triton keeps a target and a cache for each device

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.arch, 32)


def _run(call: Call, batch: int, heads: int, n: int, packed: bool) -> torch.Tensor | None:
    """The op's result. Queries, keys and values are slices of one fused projection."""
    dtype, packed = getattr(torch, call.dtype), packed or call.op != "attention"
    shape = (batch * n,) if packed else (batch, n)
    ids, coords = torch.zeros(shape, dtype=torch.int64), torch.zeros(*shape, 2)
    trajectory = Trajectory.packed(ids, coords, torch.arange(batch + 1) * n, n) if packed else Trajectory(ids, coords)
    time, distance, daily = (torch.zeros(heads, k, dtype=dtype, requires_grad=True) if k else None for k in call.knots)
    curves = Curves(
        None if time is None else Curve(time, 900.0),
        None if distance is None else Curve(distance, 5000.0 if call.far else 0.05),
        daily,
    )
    if not call.size:
        return relation_bias(trajectory, *curves)
    q, k, v = torch.empty(*shape, 3, heads, call.size, dtype=dtype, requires_grad=True).unbind(-3)
    if call.op == "attention":
        q, k, v = (x if packed else x.transpose(1, 2) for x in (q, k, v))
        mask = torch.empty(n, n, requires_grad=True) if call.masked else None
        return relation_attention(q, k, v, trajectory, *curves, None, call.causal, 0.1 * call.dropout, attn_mask=mask)
    if call.op == "returns":
        weights, codes = q.new_empty(*shape, heads, 12), ids.expand(12, -1)
        inputs = ReturnInputs(q, k, weights, codes, codes, trajectory, trajectory, curves, torch.zeros(heads, 16))
        return return_log_share(inputs, ids, ids)
    table, lists = k[:, 0].clone(), ids[:, None].repeat(1, heads)
    if call.op == "rows":
        row_adam(table.detach(), torch.zeros(len(table), 2, call.size), ids, table.detach(), 1, 0.1, 0.0)
        return row_scores(row_sums(table, lists), table, lists)
    places = None if curves.distance is None else (curves.distance, *torch.zeros(2, 3, *shape))
    if call.op == "cross-entropy":
        return cross_entropy(table, table, ids, table[:, 0], table[:, 0], places)
    scan_catalogue(table, table, table[:, 0], places, lists, k=1, logsumexp=True, targets=ids, offered=ids[None] == 0)
    return None


def record(call: Call, batch: int = 2, heads: int = 2, n: int = 100, packed: bool = False) -> list[Launch]:
    """The launches that `call` makes."""
    launches = []

    def note(kernel: Any, programs: int, arguments: tuple[Any, ...], tiling: Tiling, device: torch.device) -> None:
        launches.append(Launch(kernel, arguments, tiling))

    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32" if call.tf32 else "ieee"
    try:
        with mock.patch.object(launch, "run", note), use_backend("triton"):
            if (out := _run(call, batch, heads, n, packed)) is not None:
                out.backward(torch.empty_like(out))
    finally:
        torch.backends.cuda.matmul.fp32_precision = before
    return launches


def build(recorded: Launch, arch: int) -> Any:
    """The binary that the launch would load, through Triton's own specialisation and cache."""
    if triton.knobs.runtime.interpret:
        raise RuntimeError("TRITON_INTERPRET is set, so nothing can be compiled; unset it")
    with mock.patch.object(triton.runtime.driver, "_active", _Driver(arch)):
        return recorded.kernel.run(*recorded.arguments, grid=(1,), warmup=True, **recorded.tiling.options)


def dump(binary: Any, *flags: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, *flags, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _loops(code: list[tuple[int, str, str]]) -> Iterator[range]:
    """The addresses that each backward branch spans."""
    # Paths for diverged warps lie past the rest, and jump back.
    end = min((int(operands.split()[-1], 16) for _, opcode, operands in code if opcode == "BRA.DIV"), default=math.inf)
    for address, opcode, operands in code:
        target = re.search(r"0x([0-9a-f]+)$", operands) if opcode.startswith("BRA") and address < end else None
        if target and int(target[1], 16) < address:
            yield range(int(target[1], 16), address + 1)


def inspect(recorded: Launch, arch: int) -> dict[str, Any]:
    """Resources, and the instructions of the first loop over tiles, which in attention is the unmasked one."""
    binary = build(recorded, arch)
    text = dump(binary, "-res-usage", "-sass")
    usage = dict(re.findall(r"(REG|STACK):(\d+)", text))
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)\s*([^;]*?)\s*;", text)
    code = [(int(address, 16), opcode, operands) for address, opcode, operands in lines]
    loops = sorted(_loops(code), key=lambda loop: (loop.start, -len(loop)))
    while len(loops) > 1 and len(loops[0]) < _SEARCH_BYTES:
        del loops[0]
    loops = loops or [range(code[-1][0])]
    nested = [loop for loop in loops[1:] if loop.start in loops[0]]
    body = Counter(op for address, op, _ in code if address in loops[0] and not any(address in x for x in nested))
    pairs = recorded.tiling.own * recorded.tiling.step / (32 * recorded.tiling.warps)  # of one thread in one tile
    tile = f"{recorded.tiling.own}x{recorded.tiling.step}"
    tensor_core = sum(address in loops[0] and op.startswith(("HMMA", "HGMMA")) for address, op, _ in code)
    return {
        "kernel": recorded.name,
        "tile": tile,
        "registers": int(usage["REG"]),
        "spilled": int(usage["STACK"]),
        "shared": binary.metadata.shared,
        "per_pair": body.total() / pairs,
        "per_segment": max((sum(address in loop for address, _, _ in code) for loop in nested), default=0) / pairs,
        "tensor_core": tensor_core,
        "wide_loads": sum(count for op, count in body.items() if op.startswith("LDG") and ".128" in op),
        # Two traps that small edits spring: a tile passed through shared memory, and a wait after every product.
        "reshuffles": len(
            re.findall(rf"convert_layout.*: tensor<{tile}x(?:f32|i32|i64),.*#blocked", binary.asm["ttgir"])
        ),
        "serialised": 0 < tensor_core <= body["WARPGROUP.DEPBAR.LE"],
        "atomics": sum(op.startswith(("ATOM", "RED.", "REDG")) for _, op, _ in code),
        "opcodes": dict(body),
    }


def inspect_call(call: Call, arch: int) -> list[dict[str, Any]]:
    return [inspect(recorded, arch) for recorded in record(call)]


def fingerprints(call: Call, arch: int, **shape: Any) -> list[str]:
    """The identity of each binary that `call` needs at a `shape` of `record`."""
    return [build(recorded, arch).hash for recorded in record(call, **shape)]


def print_table(arch: int, dtype: str, size: int) -> None:
    print(f"Triton {triton.__version__}, sm_{arch}, {dtype}, d = {size}, causal\n")
    print(
        "| Kernel | Bias | Tile | Registers | Spilled bytes | Shared KB | MMA | Wide loads | Per pair | Per segment |"
    )
    print("| --- | --- | --- |" + " ---: |" * 7)
    calls = {name: Call(dtype, size, knots) for name, knots in BIASES.items()}
    calls["16 knots, dropout"] = Call(dtype, size, dropout=True)
    rows = [[(name, row) for row in inspect_call(call, arch)] for name, call in calls.items()]
    for kernel in zip(*rows, strict=True):
        for name, row in kernel:
            segment = f"{row['per_segment']:.1f}" if row["per_segment"] else ""
            print(
                f"| {row['kernel']} | {name} | {row['tile']} | {row['registers']} | {row['spilled']} "
                f"| {row['shared'] / 1024:.0f} | {row['tensor_core']} | {row['wide_loads']} | {row['per_pair']:.1f} "
                f"| {segment} |"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--arch", type=int, choices=sorted(SHARED_LIMITS), default=90)
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--size", type=int, default=64, help="head size")
    options = parser.parse_args()
    print_table(options.arch, options.dtype, options.size)


if __name__ == "__main__":
    main()
