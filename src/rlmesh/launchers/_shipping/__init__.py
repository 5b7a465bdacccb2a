"""Sends factories and models to workers, along with the user's own modules as they stand.

A worker imports each of the user's modules from the source that it is sent, so whatever an import
does to other libraries is done there too. It then gives every variable of the module, of its
classes and of its functions the value that the variable has in the run's process.

- A value that the import has already made equal is left alone. That is how a large package gets by
  with objects that pickle badly.
- An object that several values share is pickled in the smallest of them, and the others refer to
  it there, so they share it in the worker too.
- An object that cannot be sent is an error at once if the factory's code refers to it. Otherwise a
  placeholder is sent, which raises that error if it is ever used.
- A script cannot be imported without running it, so its classes and functions are pickled by value,
  with the variables that they refer to.

In the run's process, variables.py finds the user's modules, references.py traces what the factory
uses, and packing.py builds the Shipment with pickling.py and sources.py. Each worker then runs
unpacking.py.

None of that can reach an env in another interpreter, to which by_name.py sends names only.
"""
