"""Where eager converts an operand, and where it keeps a wider type, on values that tell the two apart."""

import pytest
import torch
import torch.nn.functional as F
from support.pytorch import Call, run_compiled

from cinnpy.pytorch import Report

HALVES = [torch.float16, torch.bfloat16]
# Each is one correctly rounded operation in float32, or a few, so any other conversion shows in the bits.
BINARY = [
    torch.add,
    torch.sub,
    torch.rsub,
    torch.mul,
    torch.div,
    torch.remainder,
    torch.fmod,
    torch.floor_divide,
    torch.eq,
    torch.lt,
    torch.clamp_min,
    lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    lambda a, b: torch.div(a, b, rounding_mode="floor"),
    lambda a, b: torch.where(a > b, a, b),
]
WITH_SCALAR = {
    "alpha": lambda x, s: torch.add(x, x.flip(0), alpha=s),
    "leaky_relu": F.leaky_relu,
    "threshold": lambda x, s: F.threshold(x, s, 2 * s),
    "hardtanh": lambda x, s: F.hardtanh(x, -s, s),
    "hardshrink": F.hardshrink,
    "masked_fill": lambda x, s: x.masked_fill(x > 0, s),
    "pad": lambda x, s: F.pad(x, (1, 1), value=s),
    "index_add": lambda x, s: x.index_add(0, torch.arange(len(x)), x.flip(0), alpha=s),
    "addcmul": lambda x, s: torch.addcmul(x, x.flip(0), x, value=s),
    "addcdiv": lambda x, s: torch.addcdiv(x, x.flip(0), x, value=s),
    "lerp": lambda x, s: torch.lerp(x, x.flip(0), s),
    "pow": lambda x, s: (x.abs() * 200) ** s,
    "rpow": lambda x, s: s**x,
    "isclose": lambda x, s: torch.isclose(x, x * 2, 0, s),
    "xlogy": lambda x, s: torch.xlogy(s, x.abs()),
    "logit": lambda x, s: torch.logit(x, s),
    "softplus": lambda x, s: F.softplus(x, s, 0.01),
    "elu": F.elu,
}


def values(dtype):
    torch.manual_seed(0)
    return torch.cat([torch.tensor([0.1, -0.1, 0.3, -0.3, 256, -256, 2048]), torch.randn(121) * 3]).to(dtype)


def differences(function, *args):
    """For each result, the share of its elements that are not eager's."""
    call, report = Call("", function, args, {}), Report()
    pairs = list(zip(run_compiled(call, report), call.run(), strict=True))
    assert report.groups and all(ours.dtype == theirs.dtype for ours, theirs in pairs)
    return [float((~torch.isclose(ours, theirs, 0, 0, equal_nan=True)).double().mean()) for ours, theirs in pairs]


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize(
    "other",
    [0.1, 2049, torch.tensor(0.1, dtype=torch.float64), torch.tensor([2049]), torch.arange(128) * 2 + 2049],
    ids=["float", "int", "no axes", "one int64", "int64"],
)
def test_the_other_operand_of_a_half_is_rounded_where_eager_rounds_it(dtype, other):
    orders = [1, -1] if torch.is_tensor(other) else [1]
    found = differences(lambda *x: [f(*x[::order]) for order in orders for f in BINARY], values(dtype), other)
    assert {position: share for position, share in enumerate(found) if share} == {}


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_the_scalar_settings_of_an_operator_on_halves(dtype):
    found = differences(lambda x: [f(x, s) for f in WITH_SCALAR.values() for s in (0.1, 0.3)], values(dtype))
    cases = [(name, s) for name in WITH_SCALAR for s in (0.1, 0.3)]
    assert {case: share for case, share in zip(cases, found, strict=True) if share} == {}


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, *HALVES], ids=str)
def test_every_operator_casts_as_eager_does(dtype):
    def function(x):
        into, rows = torch.zeros(x.shape, dtype=dtype), x[:, None]
        return [
            x.to(dtype),
            rows.sum(1, dtype=dtype),
            rows.prod(1, dtype=dtype),
            rows.cumsum(1, dtype=dtype),
            into.slice_scatter(x),
            into[None].select_scatter(x, 0, 0),
            into.copy_(x),
        ]

    # The last two are just over a tie, which rounding to float32 first makes exact.
    x = torch.tensor([-1.5, 300.7, 70_000.0, 1 + 2**-11 + 2**-40, 1 + 2**-8 + 2**-40], dtype=torch.float64)
    assert not any(differences(function, x))


def test_sums_of_halves_stay_in_float32_until_the_end():
    def function(x, wide):
        image, square = x[None, None], x[None]
        return [
            *[torch.addmm(x, x, x, beta=beta, alpha=1 / 64) for beta in (0, 1)],
            *[torch.baddbmm(square, square, square, beta=beta, alpha=1 / 64) for beta in (0, 1)],
            torch.addmv(x[0], x, x[0], alpha=1 / 64),
            torch.addr(x, x[0] * 8, x[0] * 8, alpha=1 / 64),
            F.avg_pool2d(image, 64),
            F.adaptive_avg_pool2d(image, 1),
            F.adaptive_avg_pool2d(image * 32, 3),
            F.mse_loss(x, x / 2),
            F.l1_loss(x, x / 2),
            F.smooth_l1_loss(x, x / 2),
            F.huber_loss(x, x / 2),
            F.binary_cross_entropy_with_logits(x, x * 0),
            F.soft_margin_loss(x / 8, x * 0 - 1),
            F.nll_loss(x * 32, torch.arange(64)),
            F.normalize(x),
            F.cosine_similarity(x, x),
            F.rms_norm(x * 8, (64,)),
            F.group_norm(x * 8, 2),
            F.instance_norm(square),
            torch.cdist(x, -x),
            x.norm(),
            x.mean(),
            x.var(),
            x.logsumexp(0),
            wide.mean(dtype=x.dtype),
        ]

    call = Call("", function, (torch.full((64, 64), 40.0, dtype=torch.float16), torch.tensor([1e5, -99_000.0])), {})
    torch.testing.assert_close(run_compiled(call, Report()), call.run(), rtol=2e-3, atol=1e-3, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_moments_of_constant_and_of_large_rows(dtype):
    def function(x, large):
        norms = F.layer_norm(x, (777,), eps=1e-12), F.batch_norm(x.T, None, None, training=True, eps=1e-12)
        return norms, torch.var_mean(x, 1), x.std(1), torch.std_mean(large)[0], (large / 100).var()

    x = torch.tensor([[0.1], [1234.567], [-3e36]], dtype=dtype).repeat(1, 777)
    large = torch.tensor([1e20, -1e20], dtype=dtype).repeat(500)
    by_row, by_column, variance, mean, deviation, *of_large = run_compiled(Call("", function, (x, large), {}), Report())
    assert not any(each.any() for each in (by_row, by_column, variance, deviation)) and mean.equal(x[:, 0])
    torch.testing.assert_close(of_large, [large.std(), (large / 100).var()])
