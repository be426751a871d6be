"""The kinds of stage that carry state: tuples, scans, recurrences and time steps."""

import textwrap
from dataclasses import replace

from fuzzing.stages import StageWriter
from fuzzing.terms import SMALL, WRAPPED, Term, tuple_of

_MAX_RECURRENT = 1100  # elements, as the reference computes them one at a time
_MAX_STEPS = 17


class CarriedWriter(StageWriter):
    def kinds(self, target):
        new = [self.several] * 4 + [self.scan] * 4 + [self.recurrence] * 9 + [self.histogram] * 2
        new += [self.iteration] * (9, 3, 0)[len(self.counters)]
        return super().kinds(target) + new

    def _parts(self, name, values, call, is_tuple=True):
        """Defines tensors in one line. Returns one of them; each of the others is a sibling, or is never used."""
        parts = [replace(x, text=f"{name}_{k}" if is_tuple else name) for k, x in enumerate(values)]
        self.lines.append(f"{tuple_of([x.text for x in parts]) if is_tuple else name} = {call}")
        self.random.shuffle(parts)
        self.siblings = [x for x in parts[1:] if self.chance(0.65)]
        return parts[0]

    def several(self):
        """A tuple from one `compute`, whose parts may share a reduction."""
        rng, (source, position, axes) = self.random, self._along_one_axis()
        if position is None or self.chance(0.2):
            values = [self.load(source, list(axes))]
        else:
            kept, extent = [x for k, x in enumerate(source.shape) if k != position], source.shape[position]
            axes = dict(zip("ijpq", kept, strict=False))
            r = self.reduce_axis(f"cn.minimum(i + 1, {extent})" if axes and self.chance(0.2) else extent)
            indices = list(axes)
            indices.insert(position, r)
            value = self.load(source, indices)
            values = self.folded(value, [r]) if self.chance(0.7) else [self.reduced(value, [r], axes, False)]
        for _ in range(rng.choice([0, 0, 1] if values[1:] else [1, 2])):
            other = rng.choice([*values, self.operand(axes)])
            values.append(other if self.chance(0.2) else self.combined(rng.choice(values), other))
        values = rng.sample(values, len(values) - (len(values) > 1 and self.chance(0.15)))
        name, shape = self.function(len(axes), tuple_of([x.text for x in values])), tuple(axes.values())
        values = [replace(x, shape=shape) for x in values]
        return self._parts(name, values, f'cn.compute({tuple_of(shape)}, {name.lower()}, "{name}")')

    def scan(self):
        source, position, axes = self._along_one_axis()
        if position is None or self.elements([*source.shape, source.shape[position]]) > self.most_points:
            return None
        value = self.load(source, list(axes))
        if self.chance(0.6):
            function, terms, is_tuple = self.reducer(value)
            results = [replace(x, bound=WRAPPED) for x in terms]
        else:
            kind = self.random.choice(["sum", "sum", "max", "min", "prod", "argmax", "argmin"])
            function, is_tuple, whole = f"cn.reduce_{kind}", False, value.to("int32").small()
            terms = [Term(f"({whole.text} * 2 + 1)", "int32", 0) if kind == "prod" else value.small()]
            terms = [whole] if kind == "sum" and value.dtype == "uint8" else terms
            keeps_type = kind in ("max", "min") or (kind == "sum" and value.is_float)
            bound = WRAPPED if kind == "prod" else SMALL * self.most_elements
            results = [Term("", terms[0].dtype if keeps_type else "int64", bound)]
        given = [source.text if x.text == value.text else self.define(source.shape, x).text for x in terms]
        name, tensors = f"T{len(self.lines)}", tuple_of(given) if is_tuple else given[0]
        call = f'cn.scan({function}, {tensors}, {position}, {self.chance(0.4)}, "{name}")'
        return self._parts(name, [replace(x, shape=source.shape) for x in results], call, is_tuple)

    def histogram(self):
        """A scatter for each row, and a stage that reads it."""
        counts = self.scatter()
        if counts is None or len(counts.shape) < 2:
            return None
        return self.mapping(0.7, counts)

    def recurrence(self):
        rng, (source, position, axes) = self.random, self._along_one_axis()
        if position is None or self.elements(source.shape) > _MAX_RECURRENT:
            return None
        own = Term("Y", source.dtype if self.chance(0.8) else self.some_type(), SMALL, source.shape)
        signs = [-1 if self.chance(0.25) else 1 for _ in axes]
        value, has_one_axis = self.load(source, list(axes)).to(own.dtype), self.chance(0.5)
        for _ in range(rng.choice([1, 1, 2, 2, 3])):
            read = self._earlier_sum if self.chance(0.25) else self._earlier_element
            term = read(own, axes, signs, position if has_one_axis else rng.randrange(len(axes)))
            value = self.combined(term.to(own.dtype), value)
        name = self.function(len(axes), value.to(own.dtype).small().text, first=["Y"])
        reverse = [k for k, sign in enumerate(signs) if sign < 0]
        shape = tuple_of(own.shape)
        self.lines.append(f'{name} = cn.recurrence({shape}, "{own.dtype}", {name.lower()}, {reverse}, "{name}")')
        return replace(own, text=name)

    def _neighbour(self, axes, leading):
        """Indices and their guards, which stay in place before the axis `leading`, and go anywhere after it."""
        indices, guards = list(axes), []
        for k, (name, extent) in list(enumerate(axes.items()))[leading + 1 :]:
            if self.chance(0.35):
                indices[k] = f"{name} + {self.random.choice([-2, -1, -1, 1, 1, 2])}"
                guards.append(f"({indices[k]} >= 0) & ({indices[k]} < {extent})")
            elif self.chance(0.15):
                forms = [f"{extent} - 1 - {name}", f"({name} + 1) % {extent}", f"cn.maximum({name} - 1, 0)"]
                is_loaded = self.least(extent) and self.chance(0.25)
                indices[k] = self.positions(axes, "0", extent) if is_loaded else self.random.choice(forms)
        return indices, guards

    def _earlier_element(self, own, axes, signs, leading):
        (indices, guards), (name, extent) = self._neighbour(axes, leading), list(axes.items())[leading]
        distance = self.random.choice([1, 1, 1, 1, 2, 2, 3, 4])
        if signs[leading] < 0:
            indices[leading], guard = f"{name} + {distance}", f"({name} + {distance} < {extent})"
        else:
            far = self.random.choice([f"{name} // 2", "0"]) if self.chance(0.08) else None
            indices[leading], guard = far or f"{name} - {distance}", f"({name} >= {distance})"
        return self.load(own, indices, [guard, *guards])

    def _earlier_sum(self, own, axes, signs, leading):
        """Over all that came before, as in a triangular solve; over a window; or over the last row, as in an RNN."""
        (indices, guards), (name, extent) = self._neighbour(axes, leading), list(axes.items())[leading]
        done, back = (name, f"{name} - 1 - @") if signs[leading] > 0 else (f"{extent} - 1 - {name}", f"{name} + 1 + @")
        if leading + 1 < len(axes) and self.chance(0.5):
            indices[-1] = r = self.reduce_axis(own.shape[-1])
            indices[leading], is_outside = back.replace("@", "0"), self.chance(0.5)
            value = self.load(own, indices, guards + [f"({done} > 0)"] * (not is_outside))
            total = self.reduced(value, [r], axes | {r: own.shape[-1]}, self.least(own.shape[-1]) > 0)
            guarded = f'cn.where({done} > 0, {total.text}, cn.const(1, "{total.dtype}"))'
            return replace(total, text=guarded) if is_outside else total
        is_window = self.chance(0.4)
        r = self.reduce_axis(self.random.choice("23") if is_window else done)
        indices[leading] = r if signs[leading] > 0 and not is_window and self.chance(0.6) else back.replace("@", r)
        return self.reduced(self.load(own, indices, guards + [f"({r} < {done})"] * is_window), [r], axes, is_window)

    def iteration(self):
        """The step is a few stages of any kind, and then one for each part of the next state."""
        rng, size = self.random, self.random.choice(self.extents)
        count = rng.choice([*"0122334458", size, size, size, self.extent(f"{size} % 4"), self.extent(f"{size} // 2")])
        initial = [self.source(), *[rng.choice(self.tensors) for _ in range(rng.choice([0, 0, 0, 1, 1, 2]))]]
        has_history = self.chance(0.35) and all(len(x.shape) < 3 for x in initial)
        most = max(self.elements([count, *x.shape]) for x in initial)
        if self.greatest(count) > _MAX_STEPS or most > self.most_elements * (1 if has_history else 8):
            return None
        initial = [self._summable(x) for x in initial]
        start, outside, is_tuple = len(self.lines), self.tensors, len(initial) > 1 or self.chance(0.1)
        self.lines.append("")  # the head of the step, which also keeps the names inside it distinct
        state = [Term(f"U{start}_{k}", x.dtype, SMALL, x.shape) for k, x in enumerate(initial)]
        self.tensors, self.counters[f"t{start}_"] = [*outside, *state[::-1]], count
        for _ in range(rng.choice([0, 0, 0, 1, 1, 2])):
            self.add_stage(None)
        after = [self._next_state(x, state).text for x in state]
        self.tensors = outside
        self.counters.popitem()
        self.read.update(x.text for x in initial)

        def packed(texts):
            return tuple_of(texts) if is_tuple else texts[0]

        inputs = [line for line in self.lines[start + 1 :] if " = cn.placeholder(" in line]
        body = [f"{packed([x.text for x in state])} = state", *self.lines[start + 1 :], f"return {packed(after)}"]
        body = [textwrap.indent(line, "    ") for line in body if line not in inputs]
        self.lines[start:] = [*inputs, f"def step{start}(t{start}_, state):", *body]
        name = f"T{len(self.lines)}"
        call = f'cn.iterate(step{start}, {packed([x.text for x in initial])}, {count}, {has_history}, "{name}")'
        values = [replace(x, shape=(count,) * has_history + x.shape) for x in state]
        return self._parts(name, values, call, is_tuple)

    def _next_state(self, old, state):
        rng, axes = self.random, dict(zip("ijpq", old.shape, strict=False))
        alike = [x for x in self.tensors if (x.shape, x.dtype) == (old.shape, old.dtype) and x.bound <= SMALL]
        if self.chance(0.2 if state[1:] else 0.06):
            return rng.choice(alike)  # parts that swap or stay, and steps that forget their state
        value = self.load(old, list(axes))
        for _ in range(rng.choice([0, 1, 2, 2])):
            value = self.combined(value, self.load(rng.choice([old, old, *alike]), *self._neighbour(axes, -1)))
        for tensor in self.tensors[self.tensors.index(state[0]) + 1 :]:
            if tensor.text not in self.read:
                value = self.combined(value, self.operand(axes, tensor))
        if self.chance(0.4):
            value = self.combined(value, self.operand(axes))
        if self.chance(0.3):
            value = self.combined(value, Term(rng.choice(list(self.counters)), "int64", _MAX_STEPS))
        result = self.define(old.shape, value.to(old.dtype).small())
        if self.chance(0.3):  # a later part may read this one
            self.tensors.append(result)
        return result
