"""Ways to look at a schedule or a kernel. Each is imported when it is first used."""

from typing import Any

from cinnpy.backends.kernel import Timing, profile_of
from cinnpy.ir.nodes.module import Module
from cinnpy.ir.support.locks import critical_section


@profile_of.define
def _profile(module: Module, timing: Timing) -> Any:
    with critical_section():
        from cinnpy.views import profile

    return profile.profile_of(module, timing)
