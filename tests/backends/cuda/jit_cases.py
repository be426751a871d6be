"""`jit` against the fake driver. test_jit.py runs this file in a process of its own."""

import pytest
from cuda_examples import random
from driver_cases import Interfaced, Packed, fake, installed  # noqa: F401
from numpy.testing import assert_allclose

import cinnpy as cn

scaled_sum = cn.jit(lambda a, b, s: (a + b) * s)


@pytest.mark.parametrize("kind", [Interfaced, Packed])
def test_the_kernel_runs_where_the_arrays_are(fake, kind):  # noqa: F811
    for n in (40, 50, 60):
        a, b = random(n), random(n, seed=1)
        fake.launches.clear()
        assert_allclose(scaled_sum(a, b, 2.0), (a + b) * 2)
        assert not fake.launches
        on_gpu = scaled_sum(kind(fake, a), kind(fake, b), 2.0)
        assert_allclose(scaled_sum(on_gpu, b, 0.5).numpy(), ((a + b) * 2 + b) / 2)
        assert len(fake.launches) == 2
    assert scaled_sum.schedule(on_gpu, b, 0.5).module.target.is_gpu
