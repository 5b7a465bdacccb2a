"""Plays the episodes of a run or a suite on the slots at hand, scores them, and saves them."""
