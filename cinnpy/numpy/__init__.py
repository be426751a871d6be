"""`jit(numpy=True)`: runs an ordinary NumPy function on arrays that record what it does. docs/numpy.md has the rules.

Tracing gives a `program` of statements in NumPy's order. `fusion`, `vectorizing` and `lowering` make that a module.
"""

from cinnpy.numpy import creation, products, reductions, shapes, statistics  # noqa: F401 (they fill the table)
