"""Ways of watching a run: hooks, the progress bar, videos and the live viewer."""
