"""The back end of `torch.compile(model, backend="cinnpy")`, and `custom_op`. Only this package imports PyTorch."""

from cinnpy.pytorch.compiling import backend
from cinnpy.pytorch.operators import custom_op
from cinnpy.pytorch.report import Report

__all__ = ["Report", "backend", "custom_op"]
