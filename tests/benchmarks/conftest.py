import os

import pytest
from assets import libero_assets

# Each simulator takes one core, and no test reaches the Hub.
os.environ |= dict.fromkeys(("OMP_NUM_THREADS", "LP_NUM_THREADS", "HF_HUB_OFFLINE"), "1")


@pytest.fixture(scope="session")
def assets():
    os.environ["LIBERO_ASSETS"] = str(folder := libero_assets())
    return folder
