"""Probes of anybody's server, on plain gRPC stubs, so that they share no fault with our clients.

They never send what could harm a server's other clients: no Shutdown, and no `close` to a model.
"""
