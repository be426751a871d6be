"""`tensorize`, which puts a machine instruction in place of a loop nest."""

from __future__ import annotations

from cinnpy.ir.nodes.intrinsic import Intrinsic, Tensorized
from cinnpy.ir.planning.tensorizing import match_of
from cinnpy.ir.support.hooks import Hook
from cinnpy.ir.target import Target
from cinnpy.schedule.base import ScheduleBase, primitive
from cinnpy.schedule.handles import InstructionLike, Loop
from cinnpy.schedule.recording import intrinsic_of
from cinnpy.schedule.refusal import Refusal

# Both need a back end. The second raises BackendError unless the instruction does what its definition says.
missing_features: Hook[[Intrinsic, Target], list[str]] = Hook()
vet: Hook[[Intrinsic, Target], None] = Hook()


class InstructionSteps(ScheduleBase):
    @primitive
    def tensorize(self, loop: Loop, instruction: InstructionLike) -> None:
        """Replaces `loop` and the loops inside it by a machine instruction: an `Instruction`, or the name of one.

        The loops must have the extents of the instruction's axes, in any order, and the block must compute its formula.
        Operands are gathered from wherever they are, which is fastest if they are adjacent. Edges are padded with
        zeros, or run as plain loops. Later steps must leave the nest as it is.

        Before:

            for i in range(4):
              for r in range(2):
                C[i] += int32(A[i, r]) * int32(A[0, r])

        After `tensorize(i, "sse2_pmaddwd")`:

            for i in tensorized(4, "sse2_pmaddwd"):
              for r in tensorized(2):
                C[i] += int32(A[i, r]) * int32(A[0, r])
        """
        intrinsic, target, var = intrinsic_of(instruction), self.module.target, self._path(loop)[-1].var
        if missing := missing_features(intrinsic, target):
            problem = f"{intrinsic.name} needs {' and '.join(missing)}, which the target {target} lacks"
            raise Refusal(problem, "Choose another instruction, or name a processor that has it as the target.")
        hint = Tensorized(var, intrinsic)
        match_of(self._tree, hint)
        vet(intrinsic, target)
        self._commit(tensorized=(*[x for x in self.module.tensorized if x.loop is not var], hint))
