"""Benchmark protocols: a full, clean, official run gets a leaderboard record, and no other does.

A benchmark is one module. To ship another, add a public module to this package with its `Protocol`
in a variable; it is then found by its name, and nothing else needs an edit. The module must import
its simulator only when it builds an env, since all of them are imported to look up a name. Other
packages declare their protocols in the entry-point group `rlmesh.protocols`.
"""

from rlmesh._bench.protocol import Protocol
from rlmesh._bench.record import save, verify
from rlmesh._bench.registry import get_protocol, protocol_names
from rlmesh._bench.summary import summarize
from rlmesh._venvs.requirements import Requirements
from rlmesh.bench._evaluate import evaluate, evaluate_async
from rlmesh.bench.bigym2 import BIGYM2
from rlmesh.bench.metaworld import METAWORLD_MT10

__all__ = [
    "BIGYM2",
    "METAWORLD_MT10",
    "Protocol",
    "Requirements",
    "evaluate",
    "evaluate_async",
    "get_protocol",
    "protocol_names",
    "save",
    "summarize",
    "verify",
]
