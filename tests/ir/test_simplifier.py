"""Index arithmetic, its simplifier and its proofs, against NumPy at every point of small signed ranges."""

import itertools
import random
from functools import reduce

import numpy as np
import pytest

from cinnpy.ir.arith.ranges import Ranges
from cinnpy.ir.arith.simplify import simplify
from cinnpy.ir.expr import Const, IndexOp, NonNegative, Sum, Var, index
from cinnpy.ir.nodes.stmt import For
from cinnpy.ir.passes.loops.loop_ranges import narrowed

n, x, y = Var("n"), Var("x"), Var("y")
GRID = dict(zip((n, x, y), np.meshgrid(range(7), range(-7, 14), range(-7, 14), indexing="ij"), strict=True))
WITH_NUMPY = {"min": np.minimum, "max": np.maximum, "mul": np.multiply, "floordiv": np.floor_divide, "mod": np.mod}
pytestmark = pytest.mark.filterwarnings("ignore:divide by zero")  # which gives 0, in NumPy too

# One or more for each rule, with a, b and c any small constants.
RULES = [
    "(x * a + b) * (y * c + 1)",
    "(x * a + y * b + 1) // c",
    "(x * a + y * b - 3) % c",
    "(x * a + b) // c * c + (x * a + b) % c",
    "(x + a) // b // c",
    "(x + a) % b % c",
    "(x // a * 2 + b) // c",
    "(x % a * 2 + b) % c",
    "(x * (n + a) + y * b + c) // (n + a)",
    "(x * (n + a) + y * b + c) % (n + a)",
    "(x * n * a + y + b) // (n * c)",
    "(x + a) // (n + b) * (n + b) * c + (x + a) % (n + b) * c",
    "least(least(x + a, y), x + b) - most(most(y, x + c), x)",
    "least(x * a, n + b) + most(y + c, 0)",
    "n - 1 - (x + a) // b * c",
    "n * a - x % (n + b) + c",
]
CONSTANTS = [-3, -1, 0, 2, 4, 6]
# The start and stop of x, then those of y, and then a fact.
CONTEXTS = [
    ("0", "4", "0", "2", "0"),
    ("-5", "6", "-3", "0", "0"),
    ("0", "n", "0", "n", "0"),
    ("0", "(n + 3) // 4", "0", "4", "n - 1 - x * 4 - y"),
    ("-n", "n * 2", "x - 1", "least(x + 2, n)", "x * 2 + 3"),
    ("1", "n + 1", "0", "x", "least(x, y) - 1"),
    ("0", "5", "0", "n", "x * y - 1"),
]


def symbolic(text, **constants):
    names = {"n": n, "x": x, "y": y, "least": index.minimum, "most": index.maximum}
    return index.of(eval(text, names | {name: Const(value) for name, value in constants.items()}))


def numeric(text, **constants):
    names = {var.name: values for var, values in GRID.items()} | {"least": np.minimum, "most": np.maximum}
    return np.broadcast_to(eval(text, names | {name: np.int64(x) for name, x in constants.items()}), GRID[n].shape)


def values_of(node):
    operands = [values_of(operand) for operand in node.operands]
    match node:
        case Var():
            return GRID[node]
        case Const(value):
            return np.full(GRID[n].shape, value)
        case Sum():
            return node.offset + sum(each * weight for each, weight in zip(operands, node.coefficients, strict=True))
        case IndexOp(name):
            return reduce(WITH_NUMPY[name], operands)
        case NonNegative():
            return operands[0] >= 0


def context(texts):
    """The ranges, and the points of the grid that lie in them."""
    x_start, x_stop, y_start, y_stop, fact = map(symbolic, texts)
    ranges = Ranges([n]).within(x, x_stop, x_start).within(y, y_stop, y_start).assuming(index.non_negative(fact))
    x_start, x_stop, y_start, y_stop, fact = map(numeric, texts)
    return ranges, (x_start <= GRID[x]) & (GRID[x] < x_stop) & (y_start <= GRID[y]) & (GRID[y] < y_stop) & (fact >= 0)


def check_in(ranges, inside, value, expected):
    expected, shown = expected[inside], f"{value} in {ranges.bounds}"
    assert (values_of(simplify(value, ranges))[inside] == expected).all(), shown
    low, high = ranges.interval(value)
    assert low <= expected.min() and expected.max() <= high, shown
    assert not ranges.proves(value - int(expected.min()) - 1), shown
    assert not ranges.proves(int(expected.max()) - 1 - value), shown
    for over, upper in itertools.product(([y], [x, y]), (False, True)):
        if (bound := ranges.extreme(value, over, upper)) is not None:
            gap = values_of(bound)[inside] - expected
            assert bound.free.isdisjoint(over) and (gap >= 0 if upper else gap <= 0).all(), shown


@pytest.mark.parametrize("rule", RULES)
def test_a_rule_keeps_every_value(rule):
    contexts = itertools.cycle([context(texts) for texts in CONTEXTS[:-1]])
    for a, b, c in itertools.product(CONSTANTS, repeat=3):
        value, expected = symbolic(rule, a=a, b=b, c=c), numeric(rule, a=a, b=b, c=c)
        assert (values_of(value) == expected).all(), (a, b, c)
        assert (values_of(index.non_negative(value)) == (expected >= 0)).all(), (a, b, c)
        check_in(*next(contexts), value, expected)


def random_text(rng, depth):
    if depth == 0 or rng.random() < 0.1:
        return rng.choice("xxyynabc")
    forms = ["({} + {})", "({} - {})", "({} * {})", "({} // {})", "({} % {})", "least({}, {})", "most({}, {})"]
    return rng.choice(forms).format(random_text(rng, depth - 1), random_text(rng, rng.randrange(depth)))


@pytest.mark.parametrize("texts", CONTEXTS, ids=" ".join)
def test_rules_in_random_combinations(texts):
    rng, (ranges, inside) = random.Random(" ".join(texts)), context(texts)
    for _ in range(400):
        text, constants = random_text(rng, 3), {name: rng.choice(CONSTANTS) for name in "abc"}
        check_in(ranges, inside, symbolic(text, **constants), numeric(text, **constants))


def test_a_narrowed_loop_has_just_the_iterations_that_meet_the_condition():
    for a, b in itertools.product([-3, -2, -1, 1, 2, 3], range(-4, 5)):
        loop = narrowed(For(x, n * 2, (), start=Const(-3)), [x * a + y + b])
        kept = (values_of(loop.start) <= GRID[x]) & (GRID[x] < values_of(loop.stop))
        assert (kept == numeric("(x >= -3) & (x < n * 2) & (x * a + y + b >= 0)", a=a, b=b)).all()


def test_the_usual_indices_do_simplify():
    ranges, _ = context(("0", "n", "0", "n", "0"))
    assert simplify((x * n + y) // n, ranges) is x
    assert simplify((x * n + y) % n, ranges) is y
    assert simplify(x // n * n + x % n, ranges) is x
    assert simplify(index.minimum(x, n - 1), ranges) is x


def test_the_order_of_terms_does_not_depend_on_which_was_made_first():
    def printed(first, second):
        i, j = Var("i"), Var("j")
        made = {text: eval(text, {"i": i, "j": j}) for text in (first, second)}
        a, b = made.values()
        return repr((a + b, a * b, index.minimum(a, b)))

    for pair in itertools.combinations(["i // 3", "i % 3", "i // 5", "j // 3", "(i + j) // 3", "(i - j) // 3", "j"], 2):
        assert printed(*pair) == printed(*reversed(pair))
