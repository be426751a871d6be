"""Random programs, as the text of their definitions."""

import random
from dataclasses import dataclass

from fuzzing import processors
from fuzzing.carried_stages import CarriedWriter
from fuzzing.terms import SCALES


@dataclass(frozen=True)
class Program:
    """`definitions` and `constraints` are Python. `limits` gives the range of each input's values."""

    definitions: str
    outputs: list
    limits: dict
    sizes: list
    target: str = "cpu"
    approximate: tuple = ()  # the outputs of a maths function
    constraints: tuple = ()  # on `group`, each dropped if it is refused
    seed: int = 0
    processor: str | None = None  # one of `processors.NAMES`, if not the host
    is_large: bool = False


def random_program(seed, most_stages=5, writing=CarriedWriter):
    """With a lower `most_stages`, the first stages of the same program."""
    rng = random.Random(f"around {seed}")
    (scale,) = rng.choices(list(SCALES), [89, 8, 3])
    writer = writing(seed, scale)
    count = rng.choice([1, 1, 2, 2, 2, 2, 2, 3, 3, 3, 4, 5][: 7 if scale == "huge" else None])
    target = "cuda" if rng.random() < 0.15 and scale != "huge" else "cpu"
    for _ in range(min(count, most_stages)):
        writer.add_stage(target)
    processor = rng.choice(processors.NAMES) if rng.random() < 0.25 and target == "cpu" else None
    made = [x.text for x in writer.tensors[1:]]
    outputs = [name for name in made if name not in writer.read or rng.random() < 0.12] + writer.approximate
    alike = [(a, b) for a in writer.tensors for b in writer.tensors if (a.shape, a.dtype) == (b.shape, b.dtype)]
    # Constraints that are likely to be refused are drawn seldom: two outputs in one buffer, a stage that waits for a
    # later one, which is likely to read it, and parts of one tuple.
    pairs = [(a.text, b.text) for a, b in alike if a.text < b.text]
    options = [f"group.share_buffer({a}, {b})" for a, b in pairs if not {a, b} <= set(outputs) or rng.random() < 0.2]
    stages = {name: int(name[1:].partition("_")[0]) for name in made}
    pairs = [(a, b) for a in made for b in made if stages[a] > stages[b] or (a != b and rng.random() < 0.1)]
    options += [f"group.ctrl_depend({a}, {b})" for a, b in pairs]
    constraints = tuple(rng.sample(options, min(len(options), rng.choice([0] * 8 + [1, 2]))))
    described = "\n".join(writer.lines), outputs, writer.inputs, writer.sizes, target, tuple(writer.approximate)
    return Program(*described, constraints, seed, processor, writer.is_large)
