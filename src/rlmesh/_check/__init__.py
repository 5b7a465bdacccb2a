"""What `rlmesh check` does. checker.py chooses the checks, and findings.py gathers the results.

The `env_*` modules check an env, local or served, by playing it. The `probe_*` modules check that
anybody's server keeps to the wire protocol.

Probes use plain gRPC stubs, so that they share no fault with our clients. They never send what
could harm a server's other clients: no Shutdown, and no `close` to a model.
"""
