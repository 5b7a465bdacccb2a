"""Notes what a side does, in its working folder, so that the sides can be compared afterwards."""

import functools
import json
import os
import time

import numpy as np
import xxhash


def note(kind, *values):
    with open(f"{kind}-{os.getpid()}.jsonl", "a") as file:
        file.write(json.dumps(values) + "\n")


def read_notes(folder, kind):
    files = folder.glob(f"{kind}-*.jsonl")
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def noting_calls(predict):
    """Note when each call began, its thread's CPU time, and a digest of what went in and out."""

    @functools.wraps(predict)
    def noted(policy, inputs):
        began, spent = time.time(), time.thread_time()
        chunk = predict(policy, inputs)
        spent, digest = time.thread_time() - spent, xxhash.xxh3_64()
        for array in (*(inputs[key] for key in sorted(inputs) if "observation." in key), chunk):
            digest.update(np.ascontiguousarray(np.asarray(array)))
        note("calls", began, spent, digest.hexdigest())
        return chunk

    return noted
