"""Gives the docstring examples the two names that they use."""

import numpy as np
import pytest

import gpupool as gp

# It has no examples, and needs JAX, which the tests do not.
collect_ignore = ["gpupool/bench/contestants/xla.py"]


@pytest.fixture(autouse=True)
def _example_names(doctest_namespace):
    doctest_namespace.update(gp=gp, np=np)
