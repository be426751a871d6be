"""`listing`: the generated code of a block or a loop, beside the IR that it came from."""

from __future__ import annotations

import html
import itertools
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from cinnpy.backends.cuda.codegen.emitter import lines_by_statement, written_by
from cinnpy.ir.analysis.tree import Site
from cinnpy.ir.expr import Var
from cinnpy.ir.nodes.program import Nest
from cinnpy.ir.nodes.stmt import Body, For, Stmt, walk
from cinnpy.ir.passes.pipeline import lower_to_program
from cinnpy.ir.planning.origins import Origins
from cinnpy.ir.planning.storage import StoragePlan
from cinnpy.ir.printing.statements import Printer
from cinnpy.ir.support.display import code_box, highlighted
from cinnpy.ir.support.dump import listening
from cinnpy.ir.support.locks import critical_section
from cinnpy.schedule import Schedule
from cinnpy.schedule.handles import Loop
from cinnpy.schedule.refusal import Refusal, shown
from cinnpy.views.sizes import estimates_for
from cinnpy.views.survey import Survey

_WIDTH = 64  # of the left column, as text
_MAX_STATEMENTS = 4  # beside one piece of assembly: more are copies of an unrolled loop

Row = tuple[str, str]


@dataclass(frozen=True, repr=False)
class Listing:
    """Each of `rows` is some IR and its code. For the CPU that IR is lowered, and `ir` is the schedule's own."""

    ir: str
    rows: tuple[Row, ...]

    def __repr__(self) -> str:
        lines = self.ir.splitlines()
        for left, right in self.rows:
            wrapped = [
                part
                for line in left.splitlines()
                for part in textwrap.wrap(line, _WIDTH, subsequent_indent=line[: -len(line.lstrip())] + "    ")
            ]
            lines.append("-" * (_WIDTH + 1) + "+" + "-" * 40)
            lines += [
                f"{a:{_WIDTH}} | {b}".rstrip()
                for a, b in itertools.zip_longest(wrapped, right.splitlines(), fillvalue="")
            ]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        cell = '<div style="flex:1;min-width:0">{}</div>'.format
        rows = [cell(code_box(highlighted(left))) + cell(code_box(html.escape(right))) for left, right in self.rows]
        head = code_box(highlighted(self.ir)) if self.ir else ""
        return head + "".join(f'<div style="display:flex;gap:8px">{x}</div>' for x in rows)


def listing(s: Schedule, where: object, sizes: Mapping[str, object]) -> Listing:
    tree, loop = s._tree, where.var if isinstance(where, Loop) else None
    try:
        sites = tree.all_sites() if where is None else tree.sites_under(s._path(where)) if loop else [s._site(where)]
    except Refusal as refusal:
        raise refusal.as_error(f"listing({shown(where)})", tree) from None
    survey = Survey(s, estimates_for(s.module, sizes, "listing")[0])
    with listening(lambda *_: None):
        rows = tuple((_cuda if s.module.target.is_gpu else _assembly)(survey, sites, loop))
    return Listing("" if s.module.target.is_gpu else _scheduled_text(survey, sites), rows)


def _only(body: Body, leaves: set[Stmt]) -> Body:
    """The leaves, in the loops and branches that are round them."""
    kept = [x.with_bodies(lambda inner: _only(inner, leaves)) if x.bodies else x for x in body]
    return tuple(x for x in kept if x in leaves or any(x.bodies))


def _scheduled_text(survey: Survey, sites: Sequence[Site]) -> str:
    return _text(survey, _only(survey.module.body, {site.block for site in sites}), survey.plan)


def _text(survey: Survey, body: Body, plan: StoragePlan | None = None) -> str:
    printer = Printer(plan)
    printer.body(body, 0, survey.tree.ranges())
    return "\n".join(printer.lines)


def _inside(body: Body, loop: Var | None) -> Body:
    """The pieces of `loop`, or all of `body` if the passes have unrolled that or bound it to threads."""
    return tuple(x for x in walk(body) if isinstance(x, For) and x.var is loop) or body


def _assembly(survey: Survey, sites: Sequence[Site], loop: Var | None) -> Iterator[Row]:
    with critical_section():
        from cinnpy.views.prediction import Prediction

    predicted, names = Prediction(survey), {site.name for site in sites}
    program = tuple(x for nest in predicted.program.nests for x in nest.body)
    wanted = {x for x in walk(_inside(program, loop)) if names.intersection(predicted.origins.get(x, ()))}
    loops = {each.label: each for each in predicted.loops}
    # Outside the loops there is mostly the start of a function or of its threads.
    is_in_loops = any(x.source in wanted for each in predicted.loops if each.source for x in each.hot)
    for label, run in itertools.groupby(predicted.blocks, lambda block: block.loop):
        blocks, compiled = list(run), loops[label]
        leaves = list(dict.fromkeys(x.source for block in blocks for x in block.instructions if x.source in wanted))
        if not leaves or (is_in_loops and not compiled.source):
            continue
        own = (compiled.source,) if compiled.source and set(leaves) <= set(walk((compiled.source,))) else program
        in_order = [x for x in walk(own) if x in leaves]
        notes = [f"# and {len(leaves) - _MAX_STATEMENTS} more statements"] * (len(leaves) > _MAX_STATEMENTS)
        if label and compiled.is_innermost:
            share = compiled.cycles / max(sum(each.cycles for each in predicted.loops), 1)
            notes.append(f"# about {max(compiled.throughput, compiled.waiting):.1f} cycles a step, {share:.0%} of all")
        code = [[f".L{x.label}:"] * bool(x.label) + [f"  {each.text}" for each in x.instructions] for x in blocks]
        yield (
            "\n".join([_text(survey, _only(own, set(in_order[:_MAX_STATEMENTS]))), *notes]),
            "\n".join(itertools.chain(*code)),
        )


def _cuda(survey: Survey, sites: Sequence[Site], loop: Var | None) -> Iterator[Row]:
    origins, names = Origins(survey.module), {site.name for site in sites}

    def pieces(nest: Nest, body: Body) -> Iterator[Stmt]:
        """The largest statements that hold nothing of another block."""
        for stmt in body:
            blocks = set(origins.of_buffers(nest, written_by((stmt,))))
            if blocks & names and (blocks <= names or not stmt.bodies):
                yield stmt
            elif blocks & names:
                yield from pieces(nest, tuple(itertools.chain(*stmt.bodies)))

    for nest, body, lines in lines_by_statement(lower_to_program(survey.module)):
        own = [site for site in sites if site.name in origins.of_nest(nest)]
        is_whole = len(own) == len(origins.of_nest(nest)) and _inside(body, loop) is body
        code = [
            textwrap.dedent("\n".join(lines.get(x, ())))
            for x in (body if is_whole else pieces(nest, _inside(body, loop)))
        ]
        if own:
            yield _scheduled_text(survey, own), "\n".join(filter(None, code))
