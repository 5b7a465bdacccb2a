"""The horizontal pass of a resize. Only Cython code uses it."""

class Across:
    """A horizontal pass, compiled to a list of byte shuffles."""
