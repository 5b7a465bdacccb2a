# /// script
# requires-python = "==3.12.*"
# dependencies = ["numpy==1.26.*"]
# ///
"""An env that needs an old NumPy, on another version of Python than that of the tests."""

import sys

import gymnasium
import numpy


def make_env():
    assert (sys.version_info[:2], numpy.__version__[:4]) == ((3, 12), "1.26")
    return gymnasium.make("CartPole-v1")
