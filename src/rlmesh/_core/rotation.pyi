# Reached from Cython alone, through rotation.pxd.
