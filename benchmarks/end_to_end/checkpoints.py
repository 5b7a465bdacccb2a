"""Saves a small ACT with seeded weights for each row that has one, by LeRobot's own code."""

import sys
from pathlib import Path

import torch
from lerobot.configs import FeatureType, PolicyFeature
from lerobot.policies import make_pre_post_processors
from lerobot.policies.act.configuration_act import ACTConfig
from lerobot.policies.act.modeling_act import ACTPolicy
from rows import ROWS

ALOHA_AT_REST = [0, -0.96, 1.16, 0, -0.3, 0, 0.5] * 2
# The frames, and the mean and spread of the state and of the action, which keep it within bounds.
FEATURES = {
    "libero": (
        {"images.image": (360, 360), "images.image2": (360, 360)},
        ([0] * 8, 1),
        ([0] * 7, 0.1),
    ),
    "aloha": ({"images.top": (480, 640)}, (ALOHA_AT_REST, 1), (ALOHA_AT_REST, 0.1)),
    "pusht": ({"image": (96, 96)}, ([256] * 2, 30), ([256] * 2, 60)),
}


def statistics(mean, spread):
    mean = torch.tensor(mean, dtype=torch.float32)
    return {"mean": mean, "std": torch.full_like(mean, spread)}


def save(row, folder):
    frames, state, action = FEATURES[row.checkpoint]
    images = {
        f"observation.{name}": PolicyFeature(FeatureType.VISUAL, (3, *size))
        for name, size in frames.items()
    }
    config = ACTConfig(
        input_features=images
        | {"observation.state": PolicyFeature(FeatureType.STATE, (len(state[0]),))},
        output_features={"action": PolicyFeature(FeatureType.ACTION, (len(action[0]),))},
        chunk_size=row.horizon,
        n_action_steps=row.horizon,
        pretrained_backbone_weights=None,
        dim_model=128,
        dim_feedforward=512,
        n_encoder_layers=2,
        use_vae=False,
        device="cpu",
    )
    stats = dict.fromkeys(images, statistics([[[0.5]]] * 3, 0.25))
    stats |= {"observation.state": statistics(*state), "action": statistics(*action)}
    torch.manual_seed(0)
    for part in (ACTPolicy(config), *make_pre_post_processors(config, dataset_stats=stats)):
        part.save_pretrained(folder / row.checkpoint)


if __name__ == "__main__":
    for row in ROWS:
        if row.checkpoint:
            save(row, Path(sys.argv[1]))
