"""Marks that several folders use. They are not in rigs.py, as child processes import that."""

import gymnasium as gym
import pytest

HAS_MODES = hasattr(gym.vector, "AutoresetMode")
needs_modes = pytest.mark.skipif(not HAS_MODES, reason="Gymnasium 1.0 has one autoreset mode")
