"""Each supported function, against NumPy, and the table of them in the docs."""

import math
import re
from pathlib import Path

import numpy as np
import pytest
from fuzzing import numpy_calls
from fuzzing.numpy_mode import assert_same, check_calls

import cinnpy as cn
from cinnpy.numpy import substitutes
from cinnpy.numpy.dispatch import IMPLEMENTATIONS
from cinnpy.numpy.ufuncs import ELEMENTWISE

PARTS = 40
NAMES = {x.__name__ for x in IMPLEMENTATIONS} | {x for x in ELEMENTWISE if hasattr(np, x)}


@pytest.mark.parametrize("part", range(PARTS))
def test_calls_give_what_numpy_gives(part):
    calls = numpy_calls.CALLS[part::PARTS]
    assert check_calls(calls, numpy_calls.arguments(part, "float64")) >= len(calls) - 3
    check_calls(calls, numpy_calls.arguments(part + 1, numpy_calls.TYPES[1 + part % 8]))


def test_every_function_is_called_by_a_test():
    texts = [*numpy_calls.CALLS, Path(__file__).with_name("numpy_examples.py").read_text()]
    assert NAMES - set(re.findall(r"\.(\w+)\(", " ".join(texts))) == set()


def test_the_docs_list_exactly_the_functions_that_there_are():
    table = (Path(__file__).parents[2] / "docs/numpy.md").read_text().partition("## What is supported")[2]
    rows = [row.split("|") for row in table.partition("\n## ")[0].splitlines() if row.startswith("| ")]
    listed = {name for row in rows if "`np.`" in row[1] for name in re.findall(r"`(?:[a-z_]+\.)*(\w+)`", row[2])}
    assert listed == NAMES | {"r_", "c_", "mgrid", "ogrid", "ndindex", "divmod"}


def test_the_functions_of_math_take_traced_numbers():
    def every(x, y):
        pairs = ("atan2", "pow", "hypot", "copysign", "fmod")
        return [getattr(math, name)(*[x + (name == "acosh"), y][: 1 + (name in pairs)]) for name in substitutes.MATHS]

    assert_same(cn.jit(every, numpy=True)(0.3, np.float32(-2.5)), every(0.3, np.float32(-2.5)), "the result")
