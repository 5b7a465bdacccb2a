"""A lane knows before each step whether its observation will be read, and hooks have a say."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rigs import Camera, Varied, remembering, spec_of

import rlmesh
import rlmesh.adapters as adapt
from rlmesh._envs.local import LocalEnvPort


class Rewards(rlmesh.RunHooks):
    def __init__(self, needed_roles):
        self.needed_roles, self.events = needed_roles, []

    def on_step(self, event):
        self.events.append(event)


def asked_about(*, stack, withhold, **options):
    """The times that a model was shown, and those that the lane said nobody would read."""
    shown, unread = [], []
    reset, step = LocalEnvPort.reset, LocalEnvPort.step

    async def reset_and_note(port, episode, reset_options):
        port.episode = episode
        return await reset(port, episode, reset_options)

    async def step_and_withhold(port, action):
        needed = port.episode.needs_observation
        observation, *rest = await step(port, action)
        unread.extend([] if needed else [int(observation["t"][0])])
        return observation if needed or not withhold else None, *rest

    class Policy(rlmesh.Model):
        spec = spec_of(cam=adapt.Image(adapt.IMAGE_PRIMARY, stack=stack), t=adapt.State("x/time"))

        def predict_chunk(self, observation):
            shown.append((int(observation["t"][0]), observation["cam"].tobytes()))
            return np.zeros((5, 1), "f4")

    env = Camera()
    env.steps = 12
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalEnvPort, "reset", reset_and_note)
        patch.setattr(LocalEnvPort, "step_eagerly", step_and_withhold)
        rlmesh.run(Policy, env, **options)
    return shown, unread


@given(st.integers(1, 5), st.integers(0, 5), st.integers(1, 2), st.sampled_from([(), None, "none"]))
def test_the_model_misses_nothing_and_nothing_else_is_needed(horizon, lead, stack, roles):
    hooks = None if roles == "none" else Rewards(roles)
    options = {"stack": stack, "execution_horizon": horizon, "prefetch_lead": lead, "hooks": hooks}

    shown, unread = asked_about(withhold=True, **options)

    assert shown == asked_about(withhold=False, **options)[0]
    if stack > 1 or roles is None:
        assert unread == []
    elif not lead:
        assert set(range(1, 12)) - set(unread) == {time for time, _ in shown} - {0}


def test_a_hook_that_needs_nothing_leaves_a_chunk_in_one_round_trip(serve):
    def play(hook):
        server, model = serve(Varied()), remembering(batched=False)
        result = rlmesh.run(model, server, seeds=[4], execution_horizon=3, hooks=hook)
        sizes = next(row for row in result.telemetry if (row.op, row.unit) == ("env.step", "bytes"))
        return [(event.reward, event.action.tolist()) for event in hook.events], sizes.count

    (sparing_steps, sparing_trips), (steps, trips) = play(quiet := Rewards(())), play(Rewards(None))

    assert sparing_steps == steps
    assert (sparing_trips, trips) == (2, 5)
    assert {(event.observation, event.render) for event in quiet.events} == {(None, None)}
    with pytest.raises(ValueError, match="read nothing"):
        quiet.events[0].read("x/time")


def test_one_hook_that_needs_observations_gets_them_for_all():
    hooks = [Rewards(()), Rewards(["x/time"])]

    rlmesh.run(remembering(batched=False), Varied(), seeds=[2], execution_horizon=3, hooks=hooks)

    assert [[e.read("x/time")[0] for e in hook.events] for hook in hooks] == [[0, 1, 2]] * 2
