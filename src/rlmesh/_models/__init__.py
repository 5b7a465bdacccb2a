"""Models in this process: their predict methods, their state, batching, and their port."""
