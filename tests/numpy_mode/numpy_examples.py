"""Whole NumPy functions as people write them, and arguments for each."""

import functools
import itertools
import math
import random
from collections import namedtuple
from math import sqrt

import numpy as np
from numpy import zeros

PROGRAMS = {}
WEIGHTS = np.linspace(0, 1, 40).reshape(8, 5)
SETTINGS = {"gain": 1.5, "taps": np.array([0.25, 0.5, 0.25])}
Pair = namedtuple("Pair", "low high")


def program(parameters):
    """`f[n,m]` is a float64 array, `s` float32, `i` small integers. `f` alone is a float, and `n` is that size."""
    return lambda function: PROGRAMS.setdefault(function.__name__, (function, parameters))[0]


def draw(parameters, seed, low=5, high=12):
    rng, own = np.random.default_rng(seed), random.Random(seed)
    sizes = {name: own.randint(low, high) for name in "nmk"}

    def one(text):
        kind, _, shape = text.rstrip("]").partition("[")
        if not shape:
            return rng.uniform(0.1, 0.9) if kind == "f" else eval(kind, {}, sizes)
        shape = eval(f"({shape},)", {}, sizes)
        return rng.integers(0, 5, shape) if kind == "i" else rng.normal(size=shape).astype({"f": "f8", "s": "f4"}[kind])

    return [*map(one, parameters.split())]


@program("f[n,m] k")
def heat_with_a_swap(u, steps):
    import numpy  # an import inside the function is followed too

    v = numpy.empty(u.shape)
    v[...] = u
    for _ in range(steps):
        v[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
        u, v = v, u
    return u


@program("f[n,m] k f")
def wave_with_three_arrays(u, steps, c):
    old, new = u.copy(), np.zeros_like(u)
    for t in range(steps):
        new[1:-1] = 2 * u[1:-1] - old[1:-1] + c * (u[2:] - 2 * u[1:-1] + u[:-2])
        new[2, 3] += math.sin(t * c)
        old, u, new = u, new, old
    return u


@program("i[n,m] k")
def life(board, steps):
    board = board > 2
    for _ in range(steps):
        near = sum(np.roll(np.roll(board, i, 0), j, 1) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j)
        board = (near == 3) | (board & (near == 2))
    return board


@program("s[n,m] s[m,k] s[k]")
def dense_layer(x, w, b):
    z = np.maximum(x @ w + b, 0)
    z = (z - z.mean(-1, keepdims=True)) / np.sqrt(z.var(-1, keepdims=True) + 1e-5)
    e = np.exp(z - z.max(axis=1)[:, None])
    return e / e.sum(axis=1, keepdims=True)


@program("f[4*n,m] f[3,m] k")
def k_means(points, centres, steps):
    for _ in range(steps):
        labels = ((points[:, None] - centres) ** 2).sum(2).argmin(1)
        for j in range(len(centres)):
            if (labels == j).any():
                centres[j] = points[labels == j].mean(axis=0)
    return labels


@program("f[n,m] i[n] f k")
def logistic_regression(x, y, rate, steps):
    w, b, losses = np.zeros(x.shape[1]), 0, np.empty(steps)
    for step in range(steps):
        p = 1 / (1 + np.exp(-(x @ w + b)))
        losses[step] = -np.mean((y > 2) * np.log(p) + (y <= 2) * np.log(1 - p))
        w -= rate * x.T @ (p - (y > 2)) / len(y)
        b -= rate * np.mean(p - (y > 2))
    return w, b, losses


@program("f[n,m]")
def distances_in_loops(x):
    n, m = x.shape
    found = zeros((n, n))
    for i in range(n):
        for j in range(i + 1, n):
            total = 0.0
            for k in range(m):
                total += (x[i, k] - x[j, k]) ** 2
            found[i, j] = found[j, i] = sqrt(total)
    return found


@program("i[n] i[m]")
def edit_distance(a, b):
    d = np.zeros((len(a) + 1, len(b) + 1), int)
    d[:, 0], d[0] = np.arange(len(a) + 1), range(len(b) + 1)
    for i, x in enumerate(a, 1):
        for j, y in enumerate(b, 1):
            d[i, j] = min(d[i - 1, j] + 1, d[i, j - 1] + 1, d[i - 1, j - 1] + (0 if x == y else 1))
    return d[-1, -1]


@program("i[n] f[n] m")
def knapsack(sizes, values, room):
    best = np.zeros(room + 1)
    for size, value in zip(sizes, values, strict=True):
        for left in range(room, size - 1, -1):
            best[left] = max(best[left], best[left - size] + value)
    return best[room]


@program("f[n,n] f[n]")
def elimination_with_pivots(a, b):
    n = len(b)
    for k in range(n):
        pivot = k + np.argmax(np.abs(a[k:, k]))
        a[[k, pivot]] = a[[pivot, k]]
        b[k], b[pivot] = b[pivot], b[k]
        factors = a[k + 1 :, k] / a[k, k]
        a[k + 1 :] -= np.outer(factors, a[k])
        b[k + 1 :] -= factors * b[k]
    x = np.zeros(n)
    for i in reversed(range(n)):
        x[i] = (b[i] - a[i, i + 1 :] @ x[i + 1 :]) / a[i, i]
    return x


@program("f[n]")
def bubble_sort(a):
    for i in range(len(a)):
        for j in range(len(a) - i - 1):
            if a[j] > a[j + 1]:
                a[j], a[j + 1] = a[j + 1], a[j]


@program("f[3*n] f")
def moving_statistics(x, share):
    smooth, peak, fall = np.empty_like(x), x[0], 0.0
    smooth[0] = x[0]
    for t in range(1, len(x)):
        smooth[t] = share * x[t] + (1 - share) * smooth[t - 1]
        if x[t] > peak:
            peak = x[t]
        elif peak - x[t] > fall:
            fall = peak - x[t]
    window = np.zeros(len(x))
    for t in range(len(x)):
        window[t] = x[max(0, t - 3) : t + 1].mean()
    return smooth, fall, window


@program("f[n,m] f[n,m] k")
def escape_times(re, im, steps):
    x, y, counts = np.zeros_like(re), np.zeros_like(im), np.zeros(re.shape, np.int32)
    for step in range(steps):
        inside = x * x + y * y < 4
        counts[inside] = step
        x[inside], y[inside] = x[inside] ** 2 - y[inside] ** 2 + re[inside], 2 * x[inside] * y[inside] + im[inside]
    return counts


@program("f[n,2] f k")
def runge_kutta(state, dt, steps):
    def slope(s):
        return np.stack([s[:, 1], -np.sin(s[:, 0])], axis=1)

    path, t = np.empty((steps, *state.shape)), 0
    for i in range(steps):
        k1 = slope(state)
        k2 = slope(state + dt / 2 * k1)
        state = state + dt * k2
        t += dt
        path[i] = state
    return path, t


@program("f[n,n] f[n]")
def conjugate_gradients(a, b):
    a = a @ a.T + len(b) * np.eye(len(b))
    x, r = np.zeros_like(b), b.copy()
    p = r
    for _ in range(4):
        ap = a.dot(p)
        alpha = r.dot(r) / p.dot(ap)
        x, rest = x + alpha * p, r - alpha * ap
        p, r = rest + (rest @ rest) / (r @ r) * p, rest
    return {"x": x, "residual": np.linalg.norm(r)}


@program("f[n,m] f[3,3]")
def filter_in_loops(image, kernel):
    padded, out = np.pad(image, 1, mode="edge"), np.zeros(image.shape)
    for i, j in np.ndindex(image.shape):
        out[i, j] = np.sum(padded[i : i + 3, j : j + 3] * kernel)
    for i, j in itertools.product(range(3), repeat=2):
        out += kernel[i, j] * padded[i : i + len(image), j : j + image.shape[1]]
    return out


@program("i[4*n] f[4*n]")
def counts_and_scatters(keys, values):
    counts, sums, last, top = np.zeros(5, int), np.zeros(5), np.zeros(5), np.full(5, -np.inf)
    for key in keys:
        counts[key] += 1
    np.add.at(sums, keys, values)
    np.maximum.at(top, keys, values)
    last[keys] = values
    once = np.zeros(5)
    once[keys] += 1
    hot = np.zeros((len(keys), 5), np.float32)
    hot[np.arange(len(keys)), keys] = 1
    return counts, sums, last, top, once, hot, np.eye(5)[keys]


@program("f[n,m] f[m,m] i[n]")
def viterbi(emissions, moves, _):
    steps, states = emissions.shape
    score, back = emissions[0], np.zeros((steps, states), dtype=int)
    for t in range(1, steps):
        options = score[:, None] + moves
        back[t], score = options.argmax(0), options.max(0) + emissions[t]
    path = np.empty(steps, int)
    path[-1] = np.argmax(score)
    for t in range(steps - 2, -1, -1):
        path[t] = back[t + 1, path[t + 1]]
    return path


@program("f[n,8] i[n]")
def captured_constants(x, rows):
    smoothed = np.convolve(x[:, 0], SETTINGS["taps"], mode="same") * SETTINGS["gain"]
    return Pair(x @ WEIGHTS + WEIGHTS[rows], smoothed)


@program("f[n,m]")
def views_alias_their_base(a):
    row, column, flat = a[1], a.T[2], a.reshape(-1)
    row *= 2
    column[::-1] += column
    flat[::3] = -flat[::3]
    a[1:] = a[:-1]
    np.fill_diagonal(a, 7)
    np.multiply(row, 3, out=a[0], where=row > 0)
    np.putmask(a, a < -1, 0)
    np.put_along_axis(a, a.argmin(1, keepdims=True), 9, 1)
    np.copyto(a[2], 1.5)
    a[3].sort()
    return row, a[::2].T, a.copy()


@program("f[n] f")
def results_that_depend_on_a_branch(x, limit):
    if x[0] > limit:
        return None
    if x[1] > 0:
        x -= 1
        return x
    return [x.sum(), x[:2] * 2, "low"]


@program("f[n]")
def search_with_a_return(x):
    for i in range(len(x)):
        if x[i] > 0.8:
            return i
    return -1


@program("f[n] k")
def python_loops_and_lists(x, count):
    parts, i = [], 0
    while i < 3:
        parts.append(x**i)
        i += 1
    for j in range(count):
        parts.append(parts[-1] * 0.5 + j)
    return np.array(parts), functools.reduce(np.maximum, parts), [x[k] for k in range(2)]


@program("f[n] k")
def loops_with_continue_and_else(x, count):
    hits = 0
    for i in range(-count, len(x)):
        if i < 0 or x[i] < 0:
            continue
        hits += 1
        x[i] = i**2
    else:
        hits *= 2
    return hits, i


@program("f[n,m] f")
def newton_until_done(a, tolerance):
    x, done, steps = np.ones_like(a), False, 0
    for _ in range(30):
        if not done:
            new = 0.5 * (x + (abs(a) + 1) / x)
            done, x, steps = bool(np.abs(new - x).max() < tolerance / 100), new, steps + 1
    return x, steps


@program("i[n] f")
def python_numbers_keep_their_types(x, rate):
    small, last, out = x.astype(np.uint8) + 1, 0, np.zeros(len(x))
    for i in range(len(x)):
        out[i], last = last - 1, small[i]
    kinds = [type(x) is np.ndarray, type(rate) is float, isinstance(x[0], np.integer), isinstance(rate, int)]
    return out, kinds, small * 2 + rate, rate * 2, rate * np.float32(2)


@program("f[n] k")
def an_alias_outlives_the_first_step(a, steps):
    b = a
    for i in range(steps):
        a[0] += 1
        if i % 2:
            b = b * 2
    return b + 0


class Model:
    def __init__(self):
        self.weights, self.scale = WEIGHTS.copy(), 2

    def hidden(self, x):
        return x @ self.weights

    def __call__(self, x):
        for row in (out := self.hidden(x)):
            row /= self.scale
        return out


MODEL = Model()


@program("f[n] f[1]")
def checks_in_steps_that_never_run_and_a_max_of_two_shapes(a, one):
    for i in range(len(a)):
        for j in range(i + 1, len(a)):
            a[j:][[0, 0, -1]] = j
        if i > 0 and 10 // i > 3:
            a[i] += math.log(i)
    return max(one * 1, one[0] + 1), min(one[0] + 1, one * 1)


@program("i[n]")
def constants_that_keep_an_axis_or_do_not_fit(at):
    counts = np.zeros(5, np.uint8)
    np.add.at(counts, at, -3)
    np.subtract.at(counts, at[at > 1], int(at[0]) - 9)
    return counts, (WEIGHTS * 2).min(1, keepdims=True) / 3


@program("i[9*n]")
def steps_that_follow_a_counter(counts):
    is_prime, sums = np.ones(len(counts), bool), np.zeros(len(counts))
    for i in range(2, len(counts)):
        if is_prime[i]:
            is_prime[i * i :: i] = False
        counts[i::i] += 1
        sums[i] = counts[::-i].sum()
        for j in range(len(counts) - 1, i, -i):
            sums[j] += counts[j - i] % 3
    return is_prime, sums


@program("f[n,8]")
def methods_of_an_object(x):
    return MODEL(x) + MODEL.hidden(x)
