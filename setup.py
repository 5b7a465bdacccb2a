"""Compiles every Cython module in src/rlmesh/_core. The rest is in pyproject.toml."""

from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

CORE = Path("src/rlmesh/_core")
# Fusing a multiply with an add would make floats depend on the processor. Nothing reads
# floating-point exception flags, and saying so lets the compiler vectorise clamps.
FLAGS = ["-O3", "-g0", "-ffp-contract=off", "-fno-trapping-math"]

extensions = [
    Extension(
        f"rlmesh._core.{source.stem}",
        [str(source)],
        include_dirs=[str(CORE), numpy.get_include()],
        depends=[str(header) for header in sorted(CORE.glob("*.h"))],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")],
        extra_compile_args=FLAGS,
    )
    for source in sorted(CORE.glob("*.pyx"))
]

setup(ext_modules=cythonize(extensions, build_dir="build", include_path=["src"], language_level=3))
