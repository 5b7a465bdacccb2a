"""Streams of bytes between two processes: over gRPC, or over the faster same-host link."""
