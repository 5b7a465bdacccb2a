"""`python -m rlmesh.serve TARGET` is `rlmesh serve TARGET`."""

import sys

from rlmesh._cli import main

if __name__ == "__main__":
    main(["serve", *sys.argv[1:]])
