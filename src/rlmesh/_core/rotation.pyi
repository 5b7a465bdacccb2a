"""Conversions between rotation encodings. Only Cython code uses them, through rotation.pxd."""
