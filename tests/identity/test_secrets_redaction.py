"""No password, key or token is saved, sent or printed, and what only looks like one is kept."""

import json
import logging
import os
import pty
import subprocess
import termios
import uuid

import pytest
from crew import Stepper, Walk, eventually
from rigs import RLMESH

import rlmesh
from rlmesh._secrets import REDACTED, is_secret, redact

NAMES = """token api_key apiKey APIKEY X-Api-Key api.key OPENAI_API_KEY hf_token HFToken githubToken
    password db_passwd DB_PASS pwd passphrase client_secret aws_secret_access_key private-key auth
    Authorization Proxy-Authorization Set-Cookie credentials api_keys api_key_2 wandb_key"""
OTHERS = """max_tokens maxTokens num_tokens tokens tokenizer token_file eos_token pad_token_id key
    unnorm_key image_key prng_key author monkey bypass forward_pass PWD secret_room_size seed"""
POLICY = """
    import rlmesh
    class Policy(rlmesh.Model):
        def load(self, headers, url, max_tokens):
            if headers != {"Authorization": "Basic %s", "Accept": "*"} or "%s" not in url:
                raise PermissionError("refused " + headers["Authorization"].split()[-1])
        def predict(self, observation):
            return 0
"""


@pytest.fixture
def secret():
    """A fresh one, since those that have been seen are remembered."""
    return f"s{uuid.uuid4().hex}"


def test_names_are_known_in_any_spelling():
    assert [name for name in NAMES.split() if not is_secret(name)] == []
    assert [name for name in OTHERS.split() if is_secret(name)] == []


@pytest.mark.parametrize(
    "text",
    [
        "cannot be built with {'apiKey': '§', 'task': 1}",
        '{"a": "{\\"password\\": \\"§\\"}"}',
        "Config(secret_key='§ §', max_tokens=5)",
        "    client = Client(token=§)",
        'headers["X-Api-Key"] = "§"',
        "Authorization: Bearer §\nAccept: all",
        "Cookie: a=§; b=§\n",
        "[('authorization', '§'), ('a', 'b')]",
        "curl --api-key § --retry 3",
        "postgres://me:§@localhost/db and redis://:§@localhost:1",
        "https://§@localhost/repo.git",
        "ws://localhost:1/?access_token=§&x=1&key=§",
        "{'auth': §}",
    ],
)
def test_text_loses_its_secrets_and_nothing_else(text, secret):
    shown = text.replace("§ §", "§").replace("Bearer §", "§").replace("a=§; b=§", "§")
    assert redact(text.replace("§", secret)) == shown.replace("§", REDACTED)
    assert redact(once := redact(text.replace("§", secret))) == once


@pytest.mark.parametrize("password", ["p@ss", "a/b#c", "x%40y:z"])
def test_a_password_in_a_url_may_hold_any_character(password):
    assert redact(f"https://me:{password}@localhost/a") == f"https://me:{REDACTED}@localhost/a"


@pytest.mark.parametrize(
    "text",
    [
        "this server needs a token; pass token= or set RLMESH_TOKEN",
        "Options(token=None, max_tokens=100, eos_token='</s>')",
        "http://localhost:8000/@me ssh://git@localhost/a tcp://127.0.0.1:1,tcp://127.0.0.1:2",
        "KeyError: 'token'",
        "hf_checkpoint_of_the_third_run",
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert redact(text) == text


def test_data_keeps_its_keys_and_its_settings():
    kept = {"max_tokens": 5, "use_auth_token": True, "token": None, 3: ["token", "image", "x"]}
    data = {"a": [{"password": 1234}], "pairs": [("Cookie", "c")], "argv": ["x", "--token", "t"]}
    assert redact(kept | data) == kept | {
        "a": [{"password": REDACTED}],
        "pairs": [("Cookie", REDACTED)],
        "argv": ["x", "--token", REDACTED],
    }


def test_a_value_is_found_without_its_name_once_it_has_been_seen(secret, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", f"1{secret}")
    redact({"url": f"https://me:2{secret}@localhost", "password": f"3{secret}\\"})
    text = f"1{secret} 2{secret} " + repr(f"3{secret}\\")
    assert redact(text) == f"{REDACTED} {REDACTED} '{REDACTED}'"


def test_a_server_neither_sends_nor_logs_a_secret(spawn, write, secret):
    env = write("""
        import crew
        def make_env(api_key):
            env = crew.Walk()
            env.step = lambda action: int(api_key)
            return env
    """)
    server = spawn(env, "--kwargs-json", json.dumps({"api_key": secret}))

    with pytest.raises(rlmesh.EnvironmentException, match="invalid literal") as raised:
        rlmesh.run(Stepper, server.address)

    assert "invalid literal" in server.log.read_text()
    assert secret not in str(raised.value) + server.log.read_text()


def test_a_worker_that_fails_to_build_does_not_send_a_secret(secret):
    task = rlmesh.Task(lambda password: int(password), {"password": secret})
    with pytest.raises(rlmesh.EnvironmentException, match="invalid literal") as raised:
        rlmesh.run_suite(Stepper, {"task": task}, workers=2)
    assert secret not in str(raised.value)


def test_the_log_of_a_recorded_error_holds_no_secret(secret, monkeypatch, caplog):
    monkeypatch.setenv("HF_TOKEN", secret)
    model = rlmesh.Model(lambda observation: int(secret))
    with caplog.at_level(logging.WARNING, "rlmesh"):
        rlmesh.run(model, Walk(), on_error="record")
    assert "Traceback" in caplog.text
    assert secret not in caplog.text


def test_a_recorder_leaves_secrets_out_of_its_config(secret):
    result = rlmesh.run(Stepper, Walk())
    (recorder := rlmesh.Recorder()).add(result, model="m", env="e", config={"apiKey": secret})
    assert recorder.to_dict()["workloads"][0]["config"] == {"apiKey": REDACTED}


def keywords(secret):
    headers = {"Authorization": f"Basic {secret}", "Accept": "*"}
    return json.dumps({"headers": headers, "url": f"ftp://a:{secret}@localhost", "max_tokens": 1})


@pytest.mark.parametrize("flags", [[], ["--traceback"]])
def test_an_error_on_the_command_line_holds_no_secret(flags, cli, write, secret):
    words = "run", write(POLICY % ("a", "b"), "policy.py"), "CartPole-v1", "--model-kwargs"
    said = cli(*flags, *words, keywords(secret), status=1).stderr
    assert f"refused {REDACTED}" in said
    assert secret not in said


def test_replay_asks_for_what_was_left_out(cli, write, tmp_path, secret):
    words = "run", write(POLICY % (secret, secret), "policy.py"), "CartPole-v1", "--seeds", 3
    cli(*words, "--out", "run", "--model-kwargs", keywords(secret))
    assert secret not in (tmp_path / "run" / "command.json").read_text()
    replay = "replay", "run", "--episode", "0", "--view", "off"

    given = {"headers": {"Authorization": f"Basic {secret}"}}
    said = cli(*replay, "--model-kwargs", json.dumps(given), status=2).stderr
    assert "the secret in url was not saved, so give it with --model-kwargs" in said
    given["url"] = f"ftp://a:{secret}@localhost"
    assert "reproduced" in cli(*replay, "--model-kwargs", json.dumps(given)).stdout

    keyboard, terminal = pty.openpty()
    pipes = {"stdin": terminal, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(
        [*RLMESH, *replay], cwd=tmp_path, start_new_session=True, **pipes
    ) as asker:
        for question, answer in (b"Authorization:", f"Basic {secret}"), (b"localhost:", secret):
            heard = b""
            while question not in heard:
                heard += (more := os.read(asker.stdout.fileno(), 999))
                assert more, heard
            eventually(lambda: not termios.tcgetattr(terminal)[3] & termios.ECHO)
            os.write(keyboard, f"{answer}\n".encode())
        assert b"reproduced" in asker.stdout.read()
    os.close(keyboard)
    os.close(terminal)
