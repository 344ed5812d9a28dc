"""Gives the docstring examples the two names that they use."""

import numpy as np
import pytest

import gpupool as gp


@pytest.fixture(autouse=True)
def _example_names(doctest_namespace):
    doctest_namespace.update(gp=gp, np=np)
