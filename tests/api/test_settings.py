"""Flags, variables and keywords that only pass a setting on."""

import sys

import gymnasium as gym
import pytest
import trustme
from rigs import MOVE, Clock, factory_of, idle

import rlmesh


def test_a_token_file_tls_and_remote_shutdown(spawn, write, tmp_path):
    (authority := trustme.CA()).cert_pem.write_to_path(tmp_path / "ca")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        own := tmp_path / "own"
    )
    flags = "--token-file", write("sesame\n", "token"), "--tls-cert", own, "--tls-key", own
    server = spawn("CartPole-v1", *flags, RLMESH_ALLOW_REMOTE_SHUTDOWN="1")
    place = {
        "host": "127.0.0.1",
        "port": int(server.address.rpartition(":")[2]),
        "transport": "tcp",
    }

    with pytest.raises(ConnectionError, match="token"):
        rlmesh.RemoteEnv(**place, tls_ca=tmp_path / "ca")
    with rlmesh.RemoteEnv(**place, token="sesame", tls_ca=tmp_path / "ca") as env:
        assert env.selected_workflow_edition == rlmesh.current_workflow_edition() == "2026.06"
        assert env.shutdown()
    assert server.wait(20) == 0


def test_variables_choose_lanes_and_a_flag_the_largest_message(spawn):
    variables = {"RLMESH_NUM_ENVS": "2", "RLMESH_VECTORIZATION_MODE": "sync"}
    server = spawn("CartPole-v1", "--max-message-bytes", 4000, **variables)

    with rlmesh.RemoteVectorEnv(server.address) as envs:
        assert (envs.num_envs, envs.env_contract.autoreset_mode) == (2, "NextStep")
        with pytest.raises(ValueError, match="max_message_bytes"):
            envs.reset(options={"padding": "x" * 5000})


def test_an_unknown_edition_is_refused_wherever_it_is_declared(monkeypatch):
    with pytest.raises(ValueError, match="1999"):
        rlmesh.ServeOptions(workflow_edition="1999.01")
    with pytest.raises(ValueError, match="1999"):
        rlmesh.run(idle(), factory_of(Clock, workflow_edition="1999.01"))
    monkeypatch.setenv("RLMESH_WORKFLOW_EDITION", "1999.01")
    with pytest.raises(ValueError, match="1999"):
        rlmesh.run(rlmesh.RANDOM_SAMPLE, Clock())
    assert rlmesh.run(rlmesh.RANDOM_SAMPLE, Clock(), workflow_edition="2026.06").num_episodes == 1


def test_a_role_named_render_keeps_its_label():
    adapt, env = rlmesh.adapters, Clock()
    env.observation_space, env.render_mode = gym.spaces.Box(0, 255, (4, 4, 3), "u1"), "rgb_array"
    env.metadata = adapt.EnvTags(adapt.ImageTag("render"), MOVE).to_metadata()

    with rlmesh.session(idle(), env) as session:
        assert session.frame_sources().labels == ("render()", "render")


def test_a_notebook_gets_a_progress_bar(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ipykernel", sys)

    rlmesh.run(idle(), Clock(), episodes=2)

    assert "2/2" in capsys.readouterr().err


def test_the_exceptions_and_a_partial_result_are_where_programs_look():
    from rlmesh._rlmesh import EnvironmentException, ProtocolException, RLMeshException

    assert (EnvironmentException, ProtocolException) == (
        rlmesh.EnvironmentException,
        rlmesh.ProtocolException,
    )
    assert issubclass(rlmesh.Cancelled, RLMeshException)
    with pytest.raises(ZeroDivisionError) as raised:
        rlmesh.run(rlmesh.Model(lambda observation: 1 / 0), Clock())
    assert rlmesh.partial_result(raised.value).num_missing == 1
