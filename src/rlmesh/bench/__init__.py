"""Benchmark protocols: a full, clean, official run gets a leaderboard record, and no other does."""

from rlmesh.bench._evaluate import evaluate, evaluate_async
from rlmesh.bench._protocol import Protocol
from rlmesh.bench._record import save, verify
from rlmesh.bench._registry import get_protocol, protocol_names
from rlmesh.bench.bigym2 import BIGYM2
from rlmesh.bench.metaworld import METAWORLD_MT10

__all__ = [
    "BIGYM2",
    "METAWORLD_MT10",
    "Protocol",
    "evaluate",
    "evaluate_async",
    "get_protocol",
    "protocol_names",
    "save",
    "verify",
]
