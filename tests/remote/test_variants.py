"""A factory's server offers its variants, and a client chooses one by its address."""

import asyncio
import dataclasses
import json
import queue
import threading
from concurrent import futures
from pathlib import Path

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from rigs import Clock, idle, outcomes

import rlmesh
from rlmesh import EnvironmentException, RemoteEnv, Variant, spaces
from rlmesh._envs.builder import EnvBuilder
from rlmesh._remote.address import Address
from rlmesh._remote.client.env_client import EnvClient
from rlmesh._remote.options import ConnectOptions
from rlmesh._remote.wire.schema import GENERATION, VARIANTS, env_pb
from rlmesh._runtime.driver import Driver
from rlmesh._targets.lookup import is_address
from rlmesh.launchers._worker import _WorkerEnvBuilder

ODD = " a/b #3, é\n"
SERVICE = "rlmesh.env.v1.EnvService"


class Wide(Clock):
    """Observes `width` numbers, and its episodes take as many steps."""

    def __init__(self, width):
        super().__init__(width)
        self.observation_space = spaces.Box(0, np.inf, (width,))
        self.on_main = threading.current_thread() is threading.main_thread()

    def observe(self):
        return super().observe().repeat(self.steps)

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], {"on_main": self.on_main}


class Widths(rlmesh.EnvFactory):
    @classmethod
    def enumerate_variants(cls):
        yield Variant("two", {"width": 2}, episodes=np.int64(50), shape=(1, np.nan))
        yield Variant("three", {"width": 3, "api_key": "hunter2-secret"})
        yield Variant(ODD, {"width": 4})

    def make(self, width=1, api_key=None):
        return Wide(width)


class Needy(Widths):
    def make(self, width, api_key=None):
        return Wide(width)


def recording(before_make=lambda width: None):
    """A factory that notes each env that it makes, and each time that it is prepared or asked."""

    class Recording(Widths):
        made, calls = [], []

        def enumerate_variants(self):
            self.calls.append("enumerate")
            return Widths.enumerate_variants()

        def prepare(self):
            self.calls.append("prepare")

        def make(self, width=1, api_key=None):
            before_make(width)
            self.made.append(env := Wide(width))
            return env

    return Recording


def offered(address):
    return Driver().run(EnvClient(Address.parse(address), ConnectOptions()).variants())


def width_at(address, **options):
    with RemoteEnv(address, **options) as env:
        observation, _ = env.reset()
        assert observation in env.observation_space
        return len(observation)


def channel_to(server):
    return grpc.insecure_channel(Address.parse(server.address).target)


def shake_hands(channel, offers=(), **fields):
    base = {"protocol_generation": GENERATION, "capabilities": dict.fromkeys(offers, "true")}
    request = env_pb.HandshakeRequest(base=base, **fields).SerializeToString()
    return env_pb.HandshakeResponse.FromString(
        channel.unary_unary(f"/{SERVICE}/Handshake")(request)
    )


def join(channel, *requests):
    """Send all the requests without waiting, and return the responses."""
    data = [env_pb.JoinRequest(**request).SerializeToString() for request in requests]
    call = channel.stream_stream(f"/{SERVICE}/Join")(iter(data))
    return [env_pb.JoinResponse.FromString(response) for response in call]


@pytest.mark.parametrize(
    "place", ["5555", "tls://[::1]:1", "unix:///tmp/s", "unix:/tmp/a%23b%2523"]
)
@pytest.mark.parametrize("variant", ["reach-v3", "libero-spatial/pick_up", "#", "%23", ODD])
def test_an_address_carries_any_id(place, variant):
    address = Address.parse(f"{place}#{variant}")

    assert is_address(f"{place}#{variant}")
    assert address == dataclasses.replace(Address.parse(place), variant=variant)
    assert Address.parse(str(address)) == address


def test_a_sockets_path_may_hold_the_mark_of_a_variant(tmp_path):
    with rlmesh.EnvServer(Widths, path=(path := tmp_path / "a#b?%41")) as server:
        server.start()
        assert path.is_socket()
        assert (width_at(None, path=path), width_at(f"{server.address}#two")) == (1, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: RemoteEnv("127.0.0.1:1#"), "names no variant"),
        (lambda: rlmesh.EnvServer(Widths, "0#two"), "not a server; leave out '#two'$"),
        (lambda: rlmesh.EnvServer(Widths, "unix:///tmp/a#b"), "write %23"),
        (lambda: rlmesh.ModelServer(idle(), "0#two"), "not a server"),
        (lambda: rlmesh.RemoteModel("127.0.0.1:1#two"), "not a model"),
        (lambda: rlmesh.RemoteModel("ws://127.0.0.1:1/path#two"), "not a model"),
    ],
)
def test_only_an_envs_client_names_a_variant(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_listing_builds_nothing_and_gives_no_params(serve):
    server = serve(factory := recording(), max_sessions=1)
    with RemoteEnv(server.address) as holder:
        holder.reset()
        assert factory.calls == ["prepare"]

        assert offered(f"{server.address}#three") == [
            Variant("two", {}, episodes=50, shape=[1, None]),
            Variant("three", {}),
            Variant(ODD, {}),
        ]
    assert len(factory.made) == 1


def test_each_variant_is_built_once_for_its_client_and_only_one_is_kept(serve):
    most_open = []
    factory = recording(lambda width: most_open.append(sum(not x.closes for x in factory.made)))
    address = serve(factory).address

    widths = [width_at(address + name) for name in ("#two", f"#{ODD}", "", "#three", "#two")]

    assert widths == [2, 4, 1, 3, 2]
    assert [env.steps for env in factory.made] == [1, *widths]
    assert (max(most_open), factory.calls) == (0, ["prepare", "enumerate"])


def test_a_client_gets_its_own_variant_after_another_has_taken_its_env(serve):
    address = serve(Widths, max_sessions=2).address
    with RemoteEnv(f"{address}#two") as two, RemoteEnv(f"{address}#three") as three:
        assert (len(two.reset()[0]), len(three.reset()[0])) == (2, 3)
        with pytest.raises(ConnectionError, match="raise max_sessions"):
            RemoteEnv(f"{address}#{ODD}")


def test_a_variant_has_the_identity_and_content_of_its_local_build(serve, tmp_path):
    address, out = serve(Widths).address, tmp_path / "run"
    local = rlmesh.run(idle(), EnvBuilder(Widths, {"width": 2}), seeds=[0, 1], out=out)
    watcher = rlmesh.RunHooks()
    watcher.on_episode_start = lambda **_: pytest.fail("it was played again")

    resumed = rlmesh.run(idle(), f"{address}#two", seeds=[0, 1], out=out, hooks=watcher)
    served = rlmesh.run(idle(), f"{address}#two", seeds=[0, 1], out=tmp_path / "served")

    assert outcomes(resumed) == outcomes(served) == outcomes(local)
    assert served.identity == local.identity
    with pytest.raises(ValueError, match="width was 2 and is now 4"):
        rlmesh.run(idle(), f"{address}#{ODD}", seeds=[0, 1], out=out)


@pytest.mark.parametrize(("lanes", "mode"), [(1, None), (2, None), (2, "sync")])
def test_a_suite_plays_every_variant_on_one_session(serve, lanes, mode):
    address = serve(EnvBuilder(Widths, {}, lanes, mode), max_sessions=1).address
    tasks = {variant.id: f"{address}#{variant.id}" for variant in offered(address)}

    suite = rlmesh.run_suite(idle(), tasks, episodes=3)

    steps = {name: [episode.steps for episode in suite[name].episodes] for name in tasks}
    assert steps == {"two": [2] * 3, "three": [3] * 3, ODD: [4] * 3}


def test_vector_handles_and_lists_of_servers_take_variants(serve, run):
    addresses = [f"{serve(EnvBuilder(Widths, num_envs=2)).address}#three" for _ in range(2)]

    with rlmesh.RemoteVectorEnv(addresses[0]) as envs:
        assert envs.reset()[0].shape == (2, 3)
    assert [episode.steps for episode in run(idle(), addresses, episodes=5).episodes] == [3] * 5


def test_a_handle_reconnects_to_its_variant(serve):
    first = serve(Widths)
    with RemoteEnv(f"{first.address}#three") as env:
        env.reset()
        first.shutdown()
        serve(Widths, first.address)
        with pytest.raises(ConnectionError):
            env.step([0])

        assert len(env.reset()[0]) == 3


def test_an_unknown_or_broken_variant_fails_only_its_own_client(serve):
    address = serve(recording(lambda width: 1 / (width - 3)), max_sessions=1).address

    with pytest.raises(ValueError, match="'twoo' is no variant on offer; did you mean 'two'"):
        RemoteEnv(f"{address}#twoo")
    with pytest.raises(EnvironmentException, match="#three: ZeroDivisionError"):
        RemoteEnv(f"{address}#three")
    assert (width_at(f"{address}#two"), width_at(address)) == (2, 1)


async def test_a_slow_build_has_the_request_timeout_and_holds_nobody_up(serve, gate):
    server = serve(recording(lambda width: width == 3 and gate.hold()))
    async with await RemoteEnv.connect_async(f"{server.address}#two") as other:
        await other.reset_async()
        slow = asyncio.create_task(
            RemoteEnv.connect_async(f"{server.address}#three", connect_timeout_seconds=1)
        )
        await gate.reached()
        with pytest.raises(TimeoutError, match=r"within 1\.1 s"):  # it waits for its turn to build
            await RemoteEnv.connect_async(f"{server.address}#{ODD}", request_timeout_seconds=1.1)
        assert (await other.step_async([0]))[1] == 0.5
        gate.open()

        async with await slow as env:
            assert len((await env.reset_async())[0]) == 3


async def test_a_server_that_is_building_is_neither_idle_nor_unhealthy(serve, gate):
    server = serve(recording(lambda width: width == 3 and gate.hold()))
    slow = asyncio.create_task(RemoteEnv.connect_async(f"{server.address}#three"))
    await gate.reached()

    server._endpoint._stop_if_idle()
    with channel_to(server) as channel:
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    gate.open()

    assert health.status == health.SERVING
    await (await slow).close_async()


def test_the_operators_keywords_apply_to_all_and_rule_some_out(serve):
    class Scaled(rlmesh.EnvFactory):
        def enumerate_variants(self):
            return [Variant(f"{x}{n}", {"goal": (x, 0), "n": n}) for x in (0, 1) for n in (1, 2)]

        def make(self, goal, n, scale=1):
            return Wide(n * scale)

    address = serve(EnvBuilder(Scaled, {"goal": [1, 0], "scale": 10})).address

    assert [variant.id for variant in offered(address)] == ["11", "12"]
    assert width_at(f"{address}#12") == 20
    with pytest.raises(ValueError, match="is no variant on offer"):
        RemoteEnv(f"{address}#02")


def test_a_client_is_told_if_the_server_has_picked_a_variant_for_it(serve):
    address = serve(Needy).address

    with pytest.warns(UserWarning, match=f"first, 'two', is played; choose one as {address}#ID"):
        unnamed = rlmesh.run(idle(), address, episodes=1)

    assert (unnamed.episodes[0].steps, len(unnamed.advisories)) == (2, 1)
    assert not rlmesh.run(idle(), f"{address}#two", episodes=1).advisories
    assert width_at(serve(EnvBuilder(Needy, {"width": 4})).address) == 4


def test_describe_reads_the_same_variants_from_an_instance_method():
    catalog = rlmesh.describe(recording())["variants"]["catalog"]

    assert [one["id"] for one in catalog] == ["two", "three", ODD]


class Unlistable(Widths):
    def enumerate_variants(self):
        raise SystemExit("no task files")


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: Wide(1), "does not serve a factory"),
        (lambda: Unlistable, "listing them failed with SystemExit: no task files"),
        (lambda: EnvBuilder(Widths, {"width": 1}), r"none agrees .* \['width'\]"),
        (lambda: _WorkerEnvBuilder(Unlistable), "does not serve a factory"),
    ],
)
def test_a_server_with_no_variants_serves_and_says_why(serve, make, why):
    address = serve(make()).address

    assert (offered(address), width_at(address)) == ([], 1)
    with pytest.raises(ValueError, match=f"offers no variants: .*{why}"):
        RemoteEnv(f"{address}#two")


def test_a_client_that_does_not_know_the_extension_sees_no_trace_of_it(serve):
    plain = type("Plain", (rlmesh.EnvFactory,), {"make": lambda self: Wide(2)})
    with channel_to(serve(Needy)) as picked, channel_to(serve(plain)) as other:
        assert shake_hands(picked) == shake_hands(other)
        assert VARIANTS not in shake_hands(picked).base.capabilities
        assert VARIANTS in shake_hands(picked, [VARIANTS]).base.capabilities
        assert join(picked, {"configure": {}})[0].configure.SerializeToString() == b""


def test_a_stream_needs_no_handshake_and_never_plays_another_variant(serve):
    def choose(variant):
        return {"configure": {"extensions": [VARIANTS], "variant": variant}}

    reset = {"reset": {}}
    with channel_to(serve(Widths)) as channel:
        *_, first, late, second = join(channel, choose("three"), reset, choose("two"), reset)
        (unknown,) = join(channel, choose("nine"), reset)

    assert [len(x.reset.observation.leaves[0]) for x in (first, second)] == [12, 12]
    assert "before the first reset" in late.error.message
    assert "'nine' is no variant" in unknown.error.message
    assert not unknown.error.is_recoverable


@pytest.fixture
def older_server(serve):
    """Starts a proxy that drops the extension from some methods, as an older server would."""
    proxies, channel = [], channel_to(serve(Widths))

    def handshake(data, context):
        request = env_pb.HandshakeRequest.FromString(data)
        if "Handshake" in proxies[0].unaware:
            request = env_pb.HandshakeRequest(base={"protocol_generation": GENERATION})
        return channel.unary_unary(f"/{SERVICE}/Handshake")(request.SerializeToString())

    def stream(requests, context):
        for data in requests:
            proxies[0].asked.put(request := env_pb.JoinRequest.FromString(data))
            yield env_pb.JoinResponse(
                configure={}, request_id=request.request_id
            ).SerializeToString()

    def start(*unaware):
        methods = {
            "Handshake": grpc.unary_unary_rpc_method_handler(handshake),
            "Join": grpc.stream_stream_rpc_method_handler(stream),
        }
        handlers = [grpc.method_handlers_generic_handler(SERVICE, methods)]
        proxies.append(proxy := grpc.server(futures.ThreadPoolExecutor(2), handlers))
        proxy.unaware, proxy.asked = unaware, queue.SimpleQueue()
        proxy.address = f"127.0.0.1:{proxy.add_insecure_port('127.0.0.1:0')}"
        proxy.start()
        return proxy

    yield start
    proxies[0].stop(None).wait()
    channel.close()


def test_a_server_that_lacks_the_extension_offers_none_and_is_refused_a_name(older_server):
    address = older_server("Handshake", "Join").address

    assert offered(address) == []
    with pytest.raises(rlmesh.ProtocolException, match="cannot choose a variant"):
        RemoteEnv(f"{address}#two")


def test_a_stream_that_does_not_confirm_the_variant_is_never_reset(older_server):
    proxy = older_server("Join")

    with pytest.raises(rlmesh.ProtocolException, match="cannot choose a variant"):
        width_at(f"{proxy.address}#two")
    assert (proxy.asked.get().configure.variant, proxy.asked.empty()) == ("two", True)


def test_the_commands_describe_and_check_a_variant_on_the_servers_main_thread(spawn, cli):
    address = spawn(f"{Path(__file__)}:Widths").address

    described = json.loads(cli("describe", f"{address}#three").stdout)
    checked = json.loads(cli("check", f"{address}#three", "--json").stdout)

    assert described["contract"]["observation_space"]["shape"] == [3]
    assert [one["id"] for one in described["variants"]["catalog"]] == ["two", "three", ODD]
    assert "hunter2" not in json.dumps(described)
    assert "an episode of 3 steps has a true record" in [x["detail"] for x in checked["checks"]]
    with RemoteEnv(f"{address}#two") as env:
        assert env.reset()[1] == {"on_main": True}
