"""A small private event loop, on which each piece of logic serves sync and async callers alike."""
