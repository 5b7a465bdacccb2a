"""`rlmesh check` and `rlmesh describe`, on sound and on faulty envs and servers."""

import json
import textwrap
from concurrent.futures import ThreadPoolExecutor

import grpc
import gymnasium as gym
import pytest
from rigs import Camera, Clock, idle, spec_of, still

import rlmesh
import rlmesh.adapters as adapt
from rlmesh._remote.wire.schema import env_pb, model_pb

WALK = """
import threading
import gymnasium as gym, numpy as np, rlmesh, rlmesh.adapters as adapt
from gymnasium import spaces
from rigs import MOVE

class Walk(gym.Env):
    observation_space = spaces.Dict(
        cam=spaces.Box(0, 255, (8, 8, 3), np.uint8), x=spaces.Box(0, 1, (2,))
    )
    action_space = spaces.Box(-1, 1, (1,))
    render_mode = "rgb_array"
    metadata = adapt.EnvTags({"cam": adapt.ImageTag(adapt.IMAGE_PRIMARY)}, MOVE).to_metadata()

    def reset(self, *, seed=None, options=None):
        self.t, self.rng = 0, np.random.default_rng(self.entropy(seed, options))
        return self.observe(), {}

    def entropy(self, seed, options):
        return seed

    def observe(self):
        assert threading.current_thread() is threading.main_thread()
        self.frame = self.rng.integers(0, 255, (8, 8, 3), np.uint8)
        return {"cam": self.frame, "x": self.rng.random(2, np.float32)}

    def step(self, action):
        self.t += 1
        return self.observe(), 1.0, self.t == 5, False, {"is_success": self.t == 5}

    def render(self):
        return self.frame

class Env(Walk):
"""


@pytest.fixture
def walk(write):
    """Writes a sound env that lives on the main thread, with these members replaced."""

    def write_env(members="pass"):
        return write(f"{WALK}{textwrap.indent(textwrap.dedent(members), '    ')}\nmake_env = Env")

    return write_env


@pytest.fixture
def check(cli):
    def call(*arguments, status=0):
        report = json.loads(cli("check", *arguments, "--json", status=status).stdout)
        assert report["ok"] == (status == 0)
        return {one["name"]: one for one in report["checks"]}

    return call


def named(verdict, checks):
    return {name for name, one in checks.items() if one["verdict"] == verdict}


@pytest.fixture
def tamper():
    """Puts a server in front of a real one, which changes its replies."""
    opened = []

    def start(server, reply=lambda message: None, hello=lambda message: None):
        is_model = isinstance(server, rlmesh.ModelServer)
        messages = model_pb if is_model else env_pb
        name = "rlmesh.model.v1.ModelService" if is_model else "rlmesh.env.v1.EnvService"
        target = server.address.removeprefix("tcp://")
        channel = grpc.insecure_channel(target, [("grpc.enable_http_proxy", 0)])

        def handshake(request, context):
            data = channel.unary_unary(f"/{name}/Handshake")(request)
            hello(message := messages.HandshakeResponse.FromString(data))
            return message.SerializeToString()

        def join(requests, context):
            context.send_initial_metadata(())
            for data in channel.stream_stream(f"/{name}/Join")(requests):
                reply(message := messages.JoinResponse.FromString(data))
                yield message.SerializeToString()

        methods = {
            "Handshake": grpc.unary_unary_rpc_method_handler(handshake),
            "Join": grpc.stream_stream_rpc_method_handler(join),
        }
        front = grpc.server(
            ThreadPoolExecutor(4), [grpc.method_handlers_generic_handler(name, methods)]
        )
        port = front.add_insecure_port("127.0.0.1:0")
        front.start()
        opened.append((front, channel))
        return f"127.0.0.1:{port}"

    yield start
    for front, channel in opened:
        front.stop(None).wait()
        channel.close()


def cartpole():
    return gym.make("CartPole-v1")


def test_a_sound_env_passes_and_never_leaves_the_main_thread(check, walk):
    checks = check(walk())

    assert set(checks) - named("pass", checks) == {"lanes"}
    assert {"repeats", "varies", "camera['cam']", "render", "tags", "records"} < set(checks)


def test_each_fault_of_an_env_is_reported_and_hides_no_other(check, walk):
    env = walk("""
        observation_space = spaces.Dict(
            cam=spaces.Box(0, 255, (8, 8, 3), np.uint8),
            x=spaces.Box(0, 1, (2,)),
            y=spaces.Box(0, 1, (2,)),
        )
        metadata = adapt.EnvTags({"x": adapt.ImageTag(adapt.IMAGE_PRIMARY)}, MOVE).to_metadata()

        def observe(self):
            x, y = np.array([np.nan, 2 + np.random.default_rng().random()]), np.zeros(3, np.float32)
            return {"cam": np.zeros((8, 8, 3), np.uint8), "x": x, "y": y}

        def step(self, action):
            return *super().step(action)[:4], {}

        def render(self):
            return np.arange(192, dtype=np.uint8).reshape(8, 8, 3)
    """)
    checks = check(env, status=1)

    failed = {"shapes", "nan", "repeats", "camera['cam']", "render", "tags", "serve"}
    assert named("fail", checks) == failed
    assert named("warn", checks) == {"dtypes", "bounds", "success"}
    assert "['y'] has shape (3,), but its space has (2,)" in checks["shapes"]["detail"]
    assert "ignores its seed" in checks["repeats"]["detail"]
    assert checks["camera['cam']"]["detail"].startswith("blank")
    assert checks["render"]["detail"].startswith("frozen")
    assert all(checks[name]["advice"] for name in failed)


def test_an_env_that_gives_every_seed_the_same_episode_is_reported(check, walk):
    checks = check(walk("def entropy(self, seed, options): return 0"))

    assert named("warn", checks) == {"varies"}
    assert "ignores its seed" in checks["varies"]["detail"]


def test_chance_that_is_drawn_when_the_env_is_made_is_reported(check, walk):
    env = walk("""
        def __init__(self): self.salt = np.random.randint(2**31)
        def entropy(self, seed, options): return seed + self.salt
    """)

    assert named("fail", check(env, status=1)) == {"repeats"}


def test_chance_that_enters_after_the_reset_is_traced_to_its_step(check, walk):
    env = walk("""
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, np.random.default_rng().random() * (self.t == 3), *rest
    """)

    assert "the reward differed at step 3" in check(env, status=1)["repeats"]["detail"]


@pytest.mark.parametrize(
    ("entropy", "verdict"), [("rlmesh.trial_index(options)", "pass"), ("seed", "warn")]
)
def test_an_env_that_declares_trials_goes_by_them(check, walk, entropy, verdict):
    env = walk(f"""
        metadata = {{rlmesh.ENV_RESET_OPTIONS_KEY: ["trial_index"]}}
        def entropy(self, seed, options): return {entropy}
    """)
    varies = check(env)["varies"]

    assert varies["verdict"] == verdict
    assert "trial" in varies["detail"]


def test_an_env_that_raises_is_named_by_line_and_still_checked(check, walk):
    env = walk("""
        def __init__(self, fatal): self.fatal = fatal
        def entropy(self, seed, options): return 7 // (seed - self.fatal) % 9
        def render(self): raise OSError("no display")
    """)
    checks = check(env, "--env-kwargs", '{"fatal": 1}', status=1)

    assert named("fail", checks) == {"episodes", "render"}
    assert "ZeroDivisionError" in checks["episodes"]["detail"]
    assert "env.py, line" in checks["episodes"]["detail"]
    assert {"repeats", "varies", "close"} < named("pass", checks)


def test_an_endless_episode_is_left_at_the_cap(check, serve):
    checks = check(serve(Clock(steps=10**9)).address, "--max-episode-steps", 4)

    assert checks["records"]["verdict"] == "skip"
    assert "within 4 steps" in checks["records"]["detail"]


@pytest.mark.parametrize(
    "make",
    [lambda: [cartpole(), cartpole()], lambda: gym.vector.SyncVectorEnv([cartpole] * 2)],
    ids=["lanes", "vector"],
)
def test_our_own_servers_of_many_envs_conform(check, serve, make):
    checks = check(serve(make()).address)

    assert {"lanes", "records", "close", "repeats", "varies"} < named("pass", checks)


def test_each_breach_of_the_protocol_is_reported_and_hides_no_other(check, serve, tamper):
    def reply(message):
        message.request_id = ""
        for record in message.step.completed_episodes:
            record.cumulative_reward += 1
        if message.HasField("close"):
            del message.close.final_episodes[:]
        if message.HasField("error"):
            message.error.is_recoverable = False

    def hello(message):
        message.base.compatible = True
        if message.HasField("env_contract"):
            message.env_contract.spec.observation_space.dict.spaces[2].text.min_length = 0

    class Textured(Camera):
        def observe(self):
            super().observe()["cam"][0, 0, 0] = 255
            return self.view

    checks = check(tamper(serve(Textured()), reply, hello), status=1)

    breaches = {"generation", "contract", "unknown arm", "bad action", "records", "close"}
    assert named("fail", checks) == breaches | {"request ids"}
    assert "cumulative_reward is 2.5, not 1.5" in checks["records"]["detail"]
    assert {"shapes", "repeats", "tags"} < named("pass", checks)


def test_a_peers_text_cannot_drive_the_terminal(cli, serve, tamper):
    def hello(message):
        message.base.peer_info.component = "\x1b]0;title\x07\nPASS  forged"

    lines = cli("check", tamper(serve(Clock()), hello=hello)).stdout.splitlines()

    assert r"\x1b]0;title\x07\nPASS  forged" in lines[0]
    assert lines[-1].endswith("skipped")


def test_a_server_that_hangs_fails_at_the_timeout(check, serve, gate):
    class Stuck(Clock):
        def reset(self, **keywords):
            gate.hold()
            return super().reset(**keywords)

    checks = check(serve(Stuck()).address, "--timeout", 0.5, status=1)

    assert "no answer to reset" in checks["reset and step"]["detail"]
    assert checks["records"]["verdict"] == "skip"


def test_nobody_at_the_address_is_a_failure(check, tmp_path):
    checks = check(f"unix://{tmp_path}/none", "--timeout", 0.1, status=1)

    assert named("fail", checks) == set(checks) == {"handshake"}


def test_a_token_comes_from_the_environment(check, serve, monkeypatch):
    address = serve(idle(), token="secret").address
    assert "RLMESH_TOKEN" in check(address, status=1)["handshake"]["detail"]

    monkeypatch.setenv("RLMESH_TOKEN", "secret")
    assert {"unknown arm", "bad request", "request ids"} < named("pass", check(address))


def test_a_model_gets_the_same_adapter_local_or_served(check, walk, write, serve):
    source = """
        import rlmesh, rlmesh.adapters as adapt
        from rigs import spec_of, still
        model = rlmesh.Model(still, spec=spec_of(pixels=adapt.Image(adapt.IMAGE_PRIMARY, size=4)))
    """
    model = rlmesh.Model(still, spec=spec_of(pixels=adapt.Image(adapt.IMAGE_PRIMARY, size=4)))
    local = check(walk(), "--model", write(source, "model.py"))
    served = check(walk(), "--model", serve(model).address)

    assert any("resize to 4x4" in line for line in local["adapter"]["notes"])
    assert served["adapter"] == local["adapter"]
    assert served["model predict"]["verdict"] == "pass"


def test_a_model_that_does_not_fit_fails(check, walk, serve):
    model = rlmesh.Model(still, spec=spec_of(hand=adapt.State(adapt.EEF_POS)))
    checks = check(walk(), "--model", serve(model).address, status=1)

    assert named("fail", checks) == {"adapter"}
    assert adapt.EEF_POS in checks["adapter"]["detail"]


def test_a_model_server_that_sends_too_many_actions_fails(check, walk, serve, tamper):
    def reply(message):
        if message.HasField("predict"):
            message.predict.actions.add()

    checks = check(walk(), "--model", tamper(serve(idle()), reply), status=1)

    assert named("fail", checks) == {"model predict"}


def test_describe_prints_json_alone_though_the_env_prints_from_c(cli, write):
    env = write("""
        import ctypes
        from rigs import Camera
        print("from Python")
        ctypes.CDLL(None).puts(b"from C")
        env = Camera()
    """)
    done = cli("describe", env)
    description = json.loads(done.stdout)

    assert description["target"]["qualname"] == "rigs:Camera"
    assert description["env_tags"]["observation"]["cam"]["role"] == adapt.IMAGE_PRIMARY
    assert "from C" in done.stderr


def test_describe_takes_a_gymnasium_id_or_a_model(cli, write):
    env = json.loads(cli("describe", "CartPole-v1").stdout)
    model = json.loads(cli("describe", write("def policy(obs): return 0", "model.py")).stdout)

    assert env["env_spec"]["action_space"]["details"]["n"] == 2
    assert (model["kind"], model["corners"]) == ("model", ["predict"])


def test_describe_gives_what_a_server_says_of_itself(cli, serve):
    env = json.loads(cli("describe", serve([Clock(), Clock()]).address).stdout)
    model = json.loads(cli("describe", serve(idle()).address).stdout)

    assert (env["kind"], env["contract"]["num_envs"]) == ("env", 2)
    assert "subset_step" in env["capabilities"]
    assert (model["kind"], model["runtime"]["package_version"]) == ("model", rlmesh.__version__)
