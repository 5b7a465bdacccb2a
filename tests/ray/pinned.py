# /// script
# dependencies = ["six==1.16.0"]
# ///
"""An env that needs a version of a package which the tests' own environment lacks."""

import gymnasium
import six


def make_env():
    assert six.__version__ == "1.16.0"
    return gymnasium.make("CartPole-v1")
