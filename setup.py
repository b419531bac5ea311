"""Builds fastpoi._C. It takes plain buffers and does not link to torch, so a build needs no torch."""

import sys
import tempfile
from pathlib import Path
from typing import Any

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension, build_ext
from setuptools import setup
from setuptools.errors import CompileError, LinkError


def has_openmp(compiler: Any) -> bool:
    """Apple's compiler lacks it, and so does clang without libomp. The kernels then run on one thread."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "probe.cpp")
        source.write_text("#include <omp.h>\nint probe() { return omp_get_max_threads(); }\n")
        try:
            objects = compiler.compile([str(source)], folder, extra_postargs=["-fopenmp"])
            compiler.link_shared_object(objects, f"{folder}/probe.so", extra_postargs=["-fopenmp"], target_lang="c++")
        except (CompileError, LinkError):
            print("fastpoi: this compiler has no OpenMP, so the kernels will run on one thread", file=sys.stderr)
            return False
    return True


class Build(build_ext):
    def build_extensions(self) -> None:
        if sys.platform != "darwin" and has_openmp(self.compiler):
            self.extensions[0].extra_compile_args.append("-fopenmp")
            self.extensions[0].extra_link_args.append("-fopenmp")
        super().build_extensions()


ParallelCompile().install()
setup(
    cmdclass={"build_ext": Build},
    ext_modules=[
        Pybind11Extension(
            "fastpoi._C",
            sorted(str(path) for path in Path("csrc").glob("*.cpp")),
            depends=sorted(str(path) for path in Path("csrc").rglob("*.h")),
            cxx_std=17,
            extra_compile_args=["-O3", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast"],
        )
    ],
)
