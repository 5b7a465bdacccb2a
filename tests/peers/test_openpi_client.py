"""The real openpi-client package: its client on our server, and its codec on our client."""

import threading

import numpy as np
import pytest
from openpi_client import msgpack_numpy
from openpi_client.action_chunk_broker import ActionChunkBroker
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from rigs import Camera, same, spec_of
from websockets.sync.server import serve

import rlmesh
import rlmesh.adapters as adapt


def test_its_client_gets_actions_from_our_server(spawn, write):
    model = write("""
        import numpy as np, rlmesh
        class Policy(rlmesh.Model):
            def predict_chunk(self, observation):
                level = observation["image"].mean() + observation["gain"]
                level += len(observation["prompt"])
                return (level + np.arange(8).reshape(4, 2)).astype("f4")
    """)
    address = spawn(model, "--protocol", "openpi", RLMESH_TOKEN="sesame").address
    client = WebsocketClientPolicy(address, api_key="sesame")
    observation = {
        "image": np.full((224, 224, 3), 5, np.uint8),
        "gain": np.float32(1),
        "prompt": "go",
    }

    assert same(client.infer(observation)["actions"], 8 + np.arange(8, dtype="f4").reshape(4, 2))
    broker = ActionChunkBroker(client, action_horizon=2)
    assert [broker.infer(observation)["actions"][0] for _ in range(3)] == [8, 10, 8]
    with pytest.raises(RuntimeError, match="KeyError: 'image'"):
        client.infer({})


def test_our_clients_bytes_decode_with_its_codec():
    def handle(connection):
        connection.send(msgpack_numpy.packb({"reset_pose": np.zeros(6)}))
        for message in connection:
            seen.append(msgpack_numpy.unpackb(message))
            actions = np.arange(10.0).reshape(10, 1)
            connection.send(msgpack_numpy.packb({"actions": actions, "state": np.float32(1)}))

    seen, env = [], Camera(6)
    inputs = {
        "observation/image": adapt.Image(adapt.IMAGE_PRIMARY),
        "prompt": adapt.Text(adapt.INSTRUCTION),
    }
    with serve(handle, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"ws://127.0.0.1:{server.socket.getsockname()[1]}"
        rlmesh.run(rlmesh.RemoteModel(address, spec=spec_of(**inputs)), env, execution_horizon=5)

    frames = [np.full((4, 6, 3), step, np.uint8) for step in (0, 5)]
    assert same(seen, [{"observation/image": frame, "prompt": "wait"} for frame in frames])
    assert env.actions == [0, 1, 2, 3, 4, 0]
