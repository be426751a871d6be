"""Reverse-mode automatic differentiation of tensor definitions. docs/gradients.md has the rules."""

from cinnpy.autodiff.functions import grad, value_and_grad
from cinnpy.autodiff.graph import gradients

__all__ = ["grad", "gradients", "value_and_grad"]
