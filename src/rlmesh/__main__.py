"""`python -m rlmesh` is `rlmesh`."""

from rlmesh._cli import main

main()
