"""A line table in which each line stands for a statement, so that the assembly can be traced to the program."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from llvmlite import ir

from cinnpy.ir.nodes.stmt import For, Stmt, walk

UNLIKELY = 1  # the line of all code that seldom runs


def key_of(stmt: Stmt, is_step: bool = False) -> Hashable:
    """The code generator copies loops and branches, but not the statements at their leaves.

    So a statement has the line of its first leaf. With `is_step`, the line is that of a loop's step and test.
    """
    leaf = next((x for x in walk((stmt,)) if not x.bodies), stmt)
    return (stmt.var, leaf) if is_step and isinstance(stmt, For) else leaf


class LineTable:
    def __init__(self) -> None:
        self.lines: dict[Hashable, int] = {None: UNLIKELY}
        self._unit: Any = None

    def location(self, function: Any, key: Hashable) -> Any:
        """The metadata for an instruction of `function`."""
        module = function.module
        file = module.add_debug_info("DIFile", {"filename": "program", "directory": ""})
        if self._unit is None:
            kinds = {"language": ir.DIToken("DW_LANG_C"), "emissionKind": ir.DIToken("LineTablesOnly")}
            self._unit = module.add_debug_info("DICompileUnit", {"file": file, **kinds}, is_distinct=True)
            module.add_named_metadata("llvm.dbg.cu", self._unit)
            module.add_named_metadata("llvm.module.flags", [ir.IntType(32)(2), "Debug Info Version", ir.IntType(32)(3)])
        if "dbg" not in function.metadata:
            kind = module.add_debug_info("DISubroutineType", {"types": module.add_metadata([])})
            fields = {"name": function.name, "type": kind, "file": file, "unit": self._unit, "isDefinition": True}
            function.set_metadata("dbg", module.add_debug_info("DISubprogram", fields, is_distinct=True))
        line = self.lines.setdefault(key, len(self.lines) + 1)
        return module.add_debug_info("DILocation", {"line": line, "scope": function.metadata["dbg"]})
