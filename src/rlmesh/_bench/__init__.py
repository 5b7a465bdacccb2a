"""What all benchmarks share: protocols and their names, the referee, summaries and records.

The benchmarks themselves are in the public package `rlmesh.bench`, where they are found by name.
"""
