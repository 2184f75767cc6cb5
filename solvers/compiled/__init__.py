"""The compiled kernel: an interpreter that takes a system as data, and solvers built on it.

`tape` describes a system and needs no numba. The other modules are slow to import.
"""
