"""Formulas for fused attention. Only the pairs of a query and a key that a causal mask or a window leaves count."""

from dataclasses import dataclass

from stallwise.analysis.operators.arguments import Arguments, Cost, dense_bytes, item_bytes, require, stored_bytes
from stallwise.schemas.timeline import Tensor

# The efficient kernel's custom_mask_type. Where the lengths differ, the diagonal meets one corner or the other.
NO_MASK, FROM_START, FROM_END = 0, 1, 2


def _pairs(queries: float, keys: float, shift: float, left: int | None, right: int | None) -> float:
    """The area of the band around the diagonal `key = query + shift`, so a causal square counts half."""

    def below(offset: float) -> float:
        corners = ((1, queries + offset), (-1, offset), (-1, queries + offset - keys), (1, offset - keys))
        return sum(sign * max(side, 0) ** 2 / 2 for sign, side in corners)

    return (queries * keys if right is None else below(shift + right)) - (0 if left is None else below(shift - left))


@dataclass(frozen=True)
class Attention:
    """Query, key and value come first, or after the gradient. Other fields are positions of arguments.

    Schemas have changed between versions, but the causal flag follows the dropout, which is the first float.
    """

    backward: bool = False
    heads_first: bool = False  # batch, heads, length, width; otherwise the length comes before the heads
    causal: int | None = FROM_END  # what the flag means; None if it is a custom_mask_type
    flag: int | None = None  # the causal one, where there is no dropout
    bias: int | None = None
    lengths: int | None = None  # the offsets of packed sequences: the queries', then the keys'
    window: int | None = None  # counted from the causal flag: keys to the left, then keys to the right
    partial: tuple[int, ...] = ()  # tensors that choose which keys count, by values that we lack

    def _sizes(self, tensor: Tensor, packed: bool) -> tuple[int, int, int, int]:
        """Batch, length, heads and width. Packed sequences are one long one."""
        shape = (1, *tensor.shape) if packed and len(tensor.shape) == 3 else tensor.shape
        require(len(shape) == 4)
        batch, first, second, width = shape
        return (batch, second, first, width) if self.heads_first and not packed else (batch, first, second, width)

    def _unpacked(self, args: Arguments, position: int, queries: int, keys: int) -> tuple[int, int, int]:
        """The sequences' lengths are on the GPU. They are known only if there is one, or all are the longest."""
        require(args.tensor(position).shape)
        if (batch := args.tensor(position).shape[0] - 1) == 1:
            return 1, queries, keys
        longest = args.first(int, position)
        require(batch > 0 and (queries, keys) == (batch * args.integer(longest), batch * args.integer(longest + 1)))
        return batch, queries // batch, keys // batch

    def _visible(self, args: Arguments, queries: int, keys: int) -> float:
        flag = self.flag or args.first(int if self.causal is None else bool, args.first(float))
        mask = args.integer(flag) if self.causal is None else self.causal * args.flag(flag)
        left = right = None
        if self.window:
            sides = (args[flag + self.window], args[flag + self.window + 1])
            left, right = (side if type(side) is int and side >= 0 else None for side in sides)
        return _pairs(queries, keys, 0 if mask == FROM_START else keys - queries, left, 0 if mask else right)

    def __call__(self, args: Arguments) -> Cost:
        query, key, value = (args.tensor(self.backward + position) for position in range(3))
        offsets = args.optional(self.lengths) if self.lengths else None
        packed = bool(offsets and offsets.shape != (0,))
        batch, queries, heads, width = self._sizes(query, packed)
        key_batch, keys, key_heads, key_width = self._sizes(key, packed)
        value_width = self._sizes(value, packed)[3]
        require(batch == key_batch and width == key_width > 0 and key_heads and heads % key_heads == 0)
        require(not args.present(*self.partial))
        if packed and self.lengths:
            batch, queries, keys = self._unpacked(args, self.lengths, queries, keys)
        pairs = batch * heads * self._visible(args, queries, keys)
        read = stored_bytes(query, key, value, args.optional(self.bias) if self.bias else None)
        result = batch * queries * heads * value_width * item_bytes(query.dtype)
        if not self.backward:
            return Cost(2 * pairs * (width + value_width), read, result, query.dtype)
        # The scores are computed again, so there are five products. It reads the result and its gradient too.
        flops = 2 * pairs * (3 * width + 2 * value_width)
        return Cost(flops, read + 2 * result, dense_bytes(query, key, value), query.dtype)
