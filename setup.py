"""Builds fastpoi._C. It takes plain buffers and does not link to torch, so a build needs no torch."""

import sys
from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup

# Apple's compiler ships without OpenMP, so the kernels run on one thread there.
OPENMP = [] if sys.platform == "darwin" else ["-fopenmp"]

ParallelCompile().install()
setup(
    ext_modules=[
        Pybind11Extension(
            "fastpoi._C",
            sorted(str(path) for path in Path("csrc").glob("*.cpp")),
            depends=sorted(str(path) for path in Path("csrc").rglob("*.h")),
            cxx_std=17,
            extra_compile_args=["-O3", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast", *OPENMP],
            extra_link_args=OPENMP,
        )
    ]
)
