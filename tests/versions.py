"""For `make test-versions`: an env on the oldest stack, a model on this one, and the reverse."""

import subprocess
import sys
import tempfile
from pathlib import Path

import rlmesh

REACH = Path(__file__).parents[1] / "examples" / "reach"
old, new = sys.argv[1], sys.executable

with tempfile.TemporaryDirectory() as folder:
    results = []
    for env_side, model_side in ((old, new), (new, old), (new, new)):
        serve = [env_side, "-m", "rlmesh", "serve", REACH / "env.py", "--port", "0"]
        with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
            address, out = server.stdout.readline().split()[4], f"{folder}/{len(results)}"
            play = [model_side, "-m", "rlmesh", "run", REACH / "policy.py", address]
            status = subprocess.call([*play, "--seeds", "0..19", "--out", out])
            server.terminate()
        assert status == 0
        results.append(rlmesh.RunResult.load(out))

sides = results[0].fingerprint
assert sides["env"]["packages"]["numpy"].startswith("1.")
assert sides["model"]["packages"]["numpy"].startswith("2.")
rows = [[(e.start_digest, e.steps, e.success) for e in result.episodes] for result in results]
assert rows[0] == rows[1] == rows[2]
print("The same episodes with", sides["env"]["language"], "and", sides["model"]["language"])
