"""Reads cells with PyArrow, which a worker lacks. The rest of `data` imports these only when it meets such cells."""
