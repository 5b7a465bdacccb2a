"""The messages of the protocol, and how spaces and values are written in them."""
