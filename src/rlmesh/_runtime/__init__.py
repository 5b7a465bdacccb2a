"""A small private event loop, on which each piece of logic serves sync and async callers alike.

docs/runtime.md explains how it works, and which thread runs what.
"""
