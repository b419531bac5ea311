"""The kernels as the compiler builds them for real chips, with the settings that the launchers choose."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

pytest.importorskip("triton", reason="Triton is for Linux only")

import triton

from bench.gpu_compile import SHARED_LIMITS, Call, fingerprints, inspect_call, record
from fastpoi.kernels import plan

# Registers and instruction counts move with the compiler, and the table was tuned with 3.9.
TUNED = triton.__version__.startswith("3.9.")
EVERYTHING = {"knots": (16, 16, 24), "far": True, "dropout": True}
NO_BIAS, TWO_KNOTS, SIXTEEN_KNOTS = (Call(knots=(k, k, 0)) for k in (0, 2, 16))

# With EVERYTHING, these reach each line of each kernel. CI also compiles them with the oldest Triton that we allow.
CORE = [
    (90, Call("bfloat16", 50, **EVERYTHING)),
    (86, Call("float32", 64, (2, 2, 0), causal=False)),
    (80, Call("float16", 0, **EVERYTHING)),
    (90, Call("bfloat16", 16, (16, 16, 24), op="returns")),
    (86, Call("float32", 64, op="catalogue")),
    (86, Call("float32", 50, op="rows")),
    (86, Call("float32", 100, op="cross-entropy")),
    (80, Call("float16", 32, (2, 0, 0), masked=True)),
]
# The widest head of a row of the table takes the most shared memory, and sm_86 has the least.
REST = [
    (90, NO_BIAS),
    (90, TWO_KNOTS),
    (90, SIXTEEN_KNOTS),
    (90, Call(dropout=True)),
    (90, Call("float16", 50, (2, 2, 0), dropout=True)),
    (90, Call("bfloat16", 50, dropout=True)),
    (90, Call("float16", 31, (0, 5, 24), causal=False)),
    (90, Call("bfloat16", 256, (2, 0, 0))),
    (90, Call("float32", 8, (0, 16, 0), tf32=True)),
    (90, Call("bfloat16", 0, (16, 16, 24))),
    (86, Call("float16", 128, (16, 0, 0))),
    (86, Call("bfloat16", 256, (0, 0, 24))),
    (86, Call("float32", 128, (2, 0, 0))),
    (86, Call("float32", 256, (16, 0, 0))),
    (86, Call("float32", 0, (2, 2, 0))),
    (80, SIXTEEN_KNOTS),
    (86, Call("float32", 256, (2, 0, 0), op="returns")),
    (90, Call("float32", 200, (0, 0, 0), op="catalogue")),
]


def _each(cases):
    return pytest.mark.parametrize(
        ("arch", "call"),
        cases,
        ids=[f"sm_{arch}-{call.dtype}-{call.op}-{call.size}-{call.knots}" for arch, call in cases],
    )


@pytest.fixture(scope="module")
def compiler():
    """Calls a function in a second process: one that has interpreted kernels cannot compile them."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("TRITON_INTERPRET", raising=False)
            pool.submit(int).result()
        yield lambda function, *args, **kwargs: pool.submit(function, *args, **kwargs).result()


@_each(CORE)
def test_core_kernels_compile(compiler, arch, call):
    assert len(set(compiler(fingerprints, call, arch))) == {"rows": 6, "cross-entropy": 5}.get(
        call.op, 3 if call.size else 2
    )


@_each(CORE + REST)
def test_kernels_fit_the_chip(compiler, arch, call):
    for kernel in compiler(inspect_call, call, arch):
        assert kernel["shared"] <= SHARED_LIMITS[arch], kernel
        assert not kernel["atomics"], kernel
        products = kernel["kernel"] not in ("gather", "dot", "adam") and (call.op, kernel["kernel"]) != (
            "cross-entropy",
            "forward",
        )
        assert bool(kernel["tensor_core"]) == (call.size > 0 and products), kernel
        if arch == 90 and call.dtype != "float32" and call.size <= 64 and call.op == "attention":
            assert kernel["spilled"] <= (0 if TUNED else 16), kernel


def test_the_cases_reach_every_row_of_the_table():
    reached = {tuple(launch.tiling for launch in record(call)) for _, call in CORE + REST}
    assert {row[-1] for row in plan._ATTENTION_TILINGS} <= reached


@pytest.mark.parametrize(
    ("call", "budget"), [(NO_BIAS, 17), (TWO_KNOTS, 40), (SIXTEEN_KNOTS, 62)], ids=["0", "2", "16"]
)
def test_inner_loops_stay_lean(compiler, call, budget):
    for kernel in compiler(inspect_call, call, 90):
        assert kernel["per_pair"] <= budget * (1 if TUNED else 1.2), kernel
        assert kernel["wide_loads"], kernel
        assert not kernel["reshuffles"], kernel
        assert not (TUNED and kernel["serialised"]), kernel


def test_an_absent_feature_leaves_no_instruction(compiler):
    for call, expected in ((NO_BIAS, False), (TWO_KNOTS, True)):
        for kernel in compiler(inspect_call, call, 90):
            assert ("MUFU.SQRT" in kernel["opcodes"]) == expected, kernel


@_each([CORE[0], *CORE[2:], (90, TWO_KNOTS)])
def test_a_new_shape_compiles_nothing(compiler, arch, call):
    usual = compiler(fingerprints, call, arch)
    for batch, heads, n in [(1, 1, 1), (16, 16, 16), (3, 1, 129), (1, 3, 1024)]:
        for packed in (False, True):
            assert compiler(fingerprints, call, arch, batch=batch, heads=heads, n=n, packed=packed) == usual


def test_sixteen_knots_with_dropout_keep_to_their_budget(compiler):
    """Forward plus backward. On Triton 3.6 to 3.9 they take 132 to 142."""
    assert sum(kernel["per_pair"] for kernel in compiler(inspect_call, Call(dropout=True), 90)) <= 145
