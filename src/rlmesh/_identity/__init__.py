"""Says which model and which env a run evaluated, so that a resumed run can tell a change.

There are three descriptions of a model or an env, and a saved run keeps them all:

- Its identity is what it is called and what it was given, as plain data: names, parameters and
  wrappers. It is the same in any process, and a resumed run compares it.
- Its fingerprint is the software that it ran on: versions, platform and git commit. That is for
  people to read. An identity and a fingerprint together are a `Provenance`.
- Its content is what it consists of, as a tree of digests: the user's code, and the weights, files
  and other data that this can reach. A resumed run compares it too, and so notices an edit that
  left every name as it was. A success function has content as well.

`provenance` is the way in to all three. `walk` builds a content tree from live objects, `kinds`
says which of them count, `code` and `digests` read the leaves, and `tree` compares trees.

Any change to what is read here, or to how it is digested, makes saved runs refuse to resume.
"""
