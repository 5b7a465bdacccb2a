"""Runs `lerobot-eval` on this command line, noting what it does, and without its videos.

It films ten episodes of each task and has no flag against that. The other sides film nothing.
"""

import sys

import plain_loops
from lerobot.scripts import lerobot_eval
from notes import note
from policies import noted_act

evaluate, rollout = lerobot_eval.eval_policy_all, lerobot_eval.rollout


def without_videos(**keywords):
    return evaluate(**keywords | {"max_episodes_rendered": 0})


def noted_rollout(**keywords):
    result = rollout(**keywords)
    for rewards, done in zip(result["reward"], result["done"], strict=True):
        note("episodes", int((~done).sum()) + 1, float(rewards.double().sum()))
    return result


if __name__ == "__main__":
    if "--env.type=libero" in sys.argv:
        plain_loops.libero_suite("libero-spatial")  # tells LIBERO where its files are
    noted_act()
    lerobot_eval.eval_policy_all, lerobot_eval.rollout = without_videos, noted_rollout
    lerobot_eval.main()
