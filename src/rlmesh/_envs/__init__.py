"""Envs of any style in this process: building, wrapping and checking them, and their ports.

A `factory` says how to make an env, and a `builder` makes one. `env` gives it Gymnasium's
interface, with the help of `foreign`, `vector`, `autoreset` and `seeding`. `local` puts it behind a
port, where `validator` and `leaf_rules` check its values, and `lockstep` splits a vector env's port
into one for each lane.
"""
