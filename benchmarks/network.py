"""Steps a second and bytes a step across a simulated network, with each extension on and off.

    python benchmarks/network.py

A proxy in a third process carries 1 Gbit/s each way, and delays every byte by half the round trip.
"""

import asyncio
import os
import sys
import time

import rigs

import rlmesh

BYTES_PER_SECOND = 1e9 / 8
HORIZON = 8


async def carry(reader, writer, delay):
    queue, free_at = asyncio.Queue(), 0.0

    async def deliver():
        while (item := await queue.get()) is not None:
            due, data = item
            await asyncio.sleep(due - time.monotonic() - 0.001)  # the loop's clock is coarse
            while time.monotonic() < due:  # noqa: ASYNC110
                await asyncio.sleep(0)
            writer.write(data)
        writer.close()

    delivery = asyncio.create_task(deliver())
    while data := await reader.read(1 << 20):
        free_at = max(free_at, time.monotonic()) + len(data) / BYTES_PER_SECOND
        queue.put_nowait((free_at + delay, data))
    queue.put_nowait(None)
    await delivery


async def proxy(upstream, round_trip_ms, address):
    async def connect(reader, writer):
        far_reader, far_writer = await asyncio.open_connection(*upstream.split("//")[1].split(":"))
        delay = float(round_trip_ms) / 2000
        both = carry(reader, far_writer, delay), carry(far_reader, writer, delay)
        await asyncio.gather(*both, return_exceptions=True)

    await (await asyncio.start_server(connect, *address.split(":"), limit=1 << 22)).serve_forever()


def measure(rig, address, horizon, extensions):
    for name in ("SAME_HOST", "STEP_AHEAD", "VIEW"):
        os.environ[f"RLMESH_{name}"] = "on" if name in extensions else "off"
    with rlmesh.RemoteEnv(address) as env:
        model = rigs.make_model(rig)
        rlmesh.run(model, env, execution_horizon=horizon, max_episode_steps=8)
        result = rlmesh.run(model, env, execution_horizon=horizon, max_episode_steps=48)
    sizes = (row for row in result.telemetry if row.op == "env.step" and row.unit == "bytes")
    [episode] = result.episodes
    return episode.steps / episode.duration_s, sum(r.avg * r.count for r in sizes) / episode.steps


def main():
    print("| env | horizon | extensions | bytes a step | steps/s at 1 ms | at 20 ms |")
    print("|---|--:|---|--:|--:|--:|")
    for rig, settings in (
        ("state", [(HORIZON, ()), (HORIZON, ("STEP_AHEAD",))]),
        (
            "3xVGA",
            [
                (1, ()),
                (1, ("VIEW",)),
                (HORIZON, ("STEP_AHEAD",)),
                (HORIZON, ("STEP_AHEAD", "VIEW")),
            ],
        ),
    ):
        with (
            rigs.server("env", rig) as env,
            rigs.server("proxy", env, "1") as near,
            rigs.server("proxy", env, "20") as far,
        ):
            for horizon, extensions in settings:
                (fast, size), (slow, _) = (
                    measure(rig, a, horizon, extensions) for a in (near, far)
                )
                names = ", ".join(extensions).lower().replace("_", " ") or "none"
                print(f"| {rig} | {horizon} | {names} | {size:,.0f} | {fast:,.0f} | {slow:,.0f} |")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--serve", "env", rig, address]:
            rlmesh.EnvServer(rigs.make_env(rig), address).serve()
        case ["--serve", "proxy", *arguments]:
            asyncio.run(proxy(*arguments))
        case _:
            main()
