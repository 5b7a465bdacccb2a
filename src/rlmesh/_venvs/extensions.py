"""How the Cython modules in `src/rlmesh/_core` are compiled, below the current folder.

The project's setup.py runs this file, and so does a Python for which rlmesh compiles them again.
Neither can import rlmesh.
"""

from __future__ import annotations

import importlib
import os
import sys
from pathlib import Path

BUILD_REQUIREMENTS = ("setuptools>=77", "Cython>=3.1", "numpy>=2")
"""Those in pyproject.toml. What is compiled against NumPy 2 also runs on 1.26."""
CORE = Path("src/rlmesh/_core")
# Fusing a multiply with an add would make floats depend on the processor. Nothing reads
# floating-point exception flags, and saying so lets the compiler vectorise clamps.
_FLAGS = ["-O3", "-g0", "-ffp-contract=off", "-fno-trapping-math"]
_MOST_JOBS = 8  # a container may see far more cores than it has the memory to compile on


def setup() -> None:
    """Call setuptools, which takes its command from `sys.argv`."""
    numpy, setuptools, cython = map(
        importlib.import_module, ("numpy", "setuptools", "Cython.Build")
    )
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    jobs = min(cores, _MOST_JOBS)
    extensions = [
        setuptools.Extension(
            f"rlmesh._core.{source.stem}",
            [str(source)],
            include_dirs=[str(CORE), numpy.get_include()],
            depends=[str(header) for header in sorted(CORE.glob("*.h"))],
            define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")],
            extra_compile_args=_FLAGS,
        )
        for source in sorted(CORE.glob("*.pyx"))
    ]
    setuptools.setup(
        ext_modules=cython.cythonize(
            extensions, build_dir="build", include_path=["src"], language_level=3, nthreads=jobs
        ),
        options={"build_ext": {"parallel": jobs}},
    )


if __name__ == "__main__":
    setup()
