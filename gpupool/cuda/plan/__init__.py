"""Which kernel and tile run a step: pure functions that never import CuPy."""
