"""What a kernel of Inductor's does. Its name has its kind, and the operators that were fused into it."""

import re

from stallwise.schemas.program import OperatorFamily

_NAME = re.compile(r"triton_(poi|red|per|tem|for|spl|b?mm)(?![a-z])(?:_fused)?(\w*)")
_INDEXING = re.compile(r"embedding|index|gather|scatter")
_ONLY_COPIES = re.compile(
    r"(_+(clone|to_copy|copy|cat|stack|unsafe_view|view|t|transpose|permute|expand|(un)?squeeze|slice|split|\d+))+"
)
_NORM = re.compile(r"(layer|rms|batch|group)_norm")
_PART = re.compile(rf"{_INDEXING.pattern}|slice|select|split|nll_loss")


def generated_family(name: str) -> OperatorFamily | None:
    """None for any other name. Only a template multiplies: in other kernels `addmm` stands for adding its bias."""
    if not (found := _NAME.match(name)):
        return None
    kind, fused = found.groups()
    if kind in ("tem", "mm", "bmm"):
        return "attention" if "flex_attention" in fused else "convolution" if "convolution" in fused else "product"
    if _NORM.search(fused):
        return "normalization"
    if kind not in ("poi", "for"):
        return "reduction"
    if _INDEXING.search(fused):
        return "indexing"
    return "layout" if _ONLY_COPIES.fullmatch(fused) and not fused.strip("_").isdigit() else "elementwise"


def slices_buffers(name: str) -> bool:
    """Whether it may touch only a part of one."""
    return bool(_PART.search(name))
