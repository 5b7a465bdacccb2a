"""The values that pass between envs and models, and the contract that describes them."""
