"""Python environments for envs that cannot share the caller's: their needs, and building them."""
