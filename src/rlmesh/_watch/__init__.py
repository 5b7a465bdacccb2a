"""Ways of watching a run. All of them are RunHooks."""
