"""The policy of the run in `bench_v1`, whose identity has a digest of this file."""


def always(timestep):
    return 1
