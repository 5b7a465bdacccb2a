"""Compiles every Cython module in src/rlmesh/_core. The rest is in pyproject.toml."""

import runpy

if __name__ == "__main__":  # Cython's own processes may import this file
    runpy.run_path("src/rlmesh/_venvs/extensions.py")["setup"]()
