"""The gradients of a result that is returned for its caller to differentiate, as a custom autograd function's is."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from stallwise.trials.standalone.arrays import is_torch
from stallwise.trials.standalone.leaves import Leaves

PREFIX = "the gradient of the output for "


def _cotangent(output: Any) -> Any:
    """Eighths between -1 and 1, which every type holds exactly."""
    steps = sys.modules["torch"].arange(output.numel(), device=output.device) * 7919 % 251 % 17
    return (steps - 8).to(output.dtype).reshape(output.shape) / 8


def gradients_of(outputs: Leaves, arguments: Leaves) -> Leaves:
    """For the inputs that ask for them. A model's parameters ask by default, also in inference, and do not count."""
    asking = {path: leaf for path, leaf in arguments.items() if f"{path}.grad" in arguments}
    asking = {path: leaf for path, leaf in asking.items() if not is_torch(leaf, "nn", "Parameter")}
    tensors = [leaf for leaf in outputs.values() if is_torch(leaf, "Tensor") and leaf.grad_fn]
    if asking and tensors:
        with contextlib.suppress(RuntimeError):  # the call has run its own backward pass, or there is none
            cotangents = list(map(_cotangent, tensors))
            found = sys.modules["torch"].autograd.grad(tensors, list(asking.values()), cotangents, allow_unused=True)
            return {PREFIX + path: gradient for path, gradient in zip(asking, found) if gradient is not None}
    return {}
