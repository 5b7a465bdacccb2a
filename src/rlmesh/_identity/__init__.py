"""What a model, an env or a success rule consists of, as a tree of digests.

A saved run keeps such a tree, and a resumed one compares its own with it. `reader` is the way in.
`walk` builds a tree from live objects, `kinds` says which of them count, `code`, `files` and
`arrays` read those kinds of leaf, and `tree` compares trees.
"""
