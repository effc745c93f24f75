"""The table of operators: the family of each, and the formula for its work."""

import math
import re
from functools import lru_cache
from typing import NamedTuple

from stallwise.analysis.operators import moving, products, streaming
from stallwise.analysis.operators.arguments import INDEX, Arguments, Cost, Count, Unknown
from stallwise.analysis.operators.attention import FROM_START, Attention
from stallwise.analysis.operators.generated import generated_family, slices_buffers
from stallwise.analysis.operators.products import convolution, product
from stallwise.analysis.operators.roofs import MATRIX_FAMILIES
from stallwise.analysis.operators.streaming import elementwise, fused_update, passes, pooling, reduction
from stallwise.schemas.program import OperatorFamily
from stallwise.schemas.timeline import Input, Tensor

MAX_ELEMENTS = 2**63  # PyTorch counts them in 64 bits

# Names lack `aten::`, and the underscore that ends one that works in place. A _foreach operator takes the row of the
# operator that it repeats. None is for a family alone: the operator only calls others, or its inputs do not tell.
_TABLE: dict[OperatorFamily, dict[str, Count | None]] = {
    "product": {
        "mm bmm mv dot vdot": product(),
        "addmm _addmm_activation baddbmm addmv": product(first=1),
        "addbmm": product(first=1, sums_batch=True),
        "_int_mm": product(result="int32"),
        "_scaled_mm _scaled_mm_v2 trtllm::cublas_scaled_mm": product(result="bits16"),  # nearly always
        "_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2": products.grouped_product,
        "_weight_int8pack_mm aiter::gemm_a16w16 vllm::rocm_unquantized_gemm": products.linear,
        "_cudnn_rnn miopen_rnn": products.recurrent,
        "_cudnn_rnn_backward miopen_rnn_backward": products.recurrent_backward,
        "linear matmul einsum _rocm_C::wvSplitK _rocm_C::LLMM1": None,
        # How many values a sparse tensor holds is not recorded.
        """_sparse_mm _sparse_addmm _sparse_sparse_matmul _sparse_mm_reduce_impl sparse_sampled_addmm hspmm sspaddmm
        _cslt_sparse_mm _sparse_semi_structured_mm _sparse_semi_structured_addmm torch_sparse::spmm_sum
        torch_sparse::spmm_mean""": None,
    },
    "convolution": {
        "convolution _convolution": convolution(3, 4, 5, groups=8, output_padding=7, flag=6),
        "cudnn_convolution": convolution(3, 2, 4, groups=5),
        "cudnn_convolution_transpose": convolution(4, 2, 5, groups=6, output_padding=3),
        "cudnn_convolution_relu miopen_convolution_relu": convolution(3, 4, 5, groups=6),
        "cudnn_convolution_add_relu miopen_convolution_add_relu": convolution(5, 6, 7, groups=8),
        "miopen_convolution miopen_depthwise_convolution": convolution(4, 3, 5, groups=6),
        "miopen_convolution_transpose": convolution(5, 3, 6, groups=7, output_padding=4),
        "convolution_backward": products.convolution_backward,
    },
    "attention": {
        "_flash_attention_forward": Attention(lengths=3, window=3, partial=(13, 15)),
        "_flash_attention_backward": Attention(backward=True, lengths=6, window=4),
        "_efficient_attention_forward": Attention(causal=None, bias=3, lengths=4, partial=(12,)),
        "_efficient_attention_backward": Attention(backward=True, causal=None, bias=4, lengths=6),
        "_cudnn_attention_forward": Attention(heads_first=True, causal=FROM_START, bias=3, lengths=4),
        "_cudnn_attention_backward _scaled_dot_product_cudnn_attention_backward": Attention(
            backward=True, heads_first=True, causal=FROM_START, bias=8, lengths=9
        ),
        "_scaled_dot_product_flash_attention": Attention(heads_first=True),
        "_scaled_dot_product_flash_attention_backward": Attention(backward=True, heads_first=True),
        """_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention
        _scaled_dot_product_fused_attention_overrideable""": Attention(heads_first=True, causal=FROM_START, bias=3),
        """_scaled_dot_product_efficient_attention_backward
        _scaled_dot_product_fused_attention_overrideable_backward""": Attention(
            backward=True, heads_first=True, causal=FROM_START, bias=4
        ),
        "_scaled_dot_product_flash_attention_for_cpu": Attention(heads_first=True, causal=FROM_START, bias=5),
        "_scaled_dot_product_flash_attention_for_cpu_backward": Attention(
            backward=True, heads_first=True, causal=FROM_START, bias=8
        ),
        """flash_attn::_flash_attn_forward aiter::_flash_attn_forward aiter::mha_fwd
        aiter::fmha_v3_fwd""": Attention(window=1),
        """flash_attn::_flash_attn_backward aiter::_flash_attn_backward aiter::mha_bwd
        aiter::fmha_v3_bwd""": Attention(backward=True, window=1),
        "flash_attn::_flash_attn_varlen_forward": Attention(lengths=3, window=1, partial=(15, 16, 17)),
        "flash_attn::_flash_attn_varlen_backward": Attention(backward=True, lengths=9, window=1),
        "flash_attn_3::fwd": Attention(flag=24, lengths=7, window=1, partial=(3, 10, 11, 14, 15, 16)),
        "flash_attn_3::bwd": Attention(backward=True, flag=16, lengths=9, window=1, partial=(11, 12)),
    },
    "normalization": {
        "native_layer_norm _fused_rms_norm": passes(5, reads=(0, 2, 3)),
        """native_batch_norm cudnn_batch_norm miopen_batch_norm _native_batch_norm_legit _batch_norm_with_update
        _native_batch_norm_legit_no_training _batch_norm_no_update native_group_norm""": passes(5, reads=(0, 1, 2)),
        """native_layer_norm_backward _fused_rms_norm_backward native_batch_norm_backward cudnn_batch_norm_backward
        miopen_batch_norm_backward native_group_norm_backward""": streaming.norm_backward,
        "batch_norm_stats batch_norm_update_stats": passes(3, writes=()),
        "batch_norm_elemt _weight_norm_interface": passes(2),
        "batch_norm_backward_reduce": passes(4, reads=(0, 1), writes=()),
        "batch_norm_backward_elemt _weight_norm_interface_backward": passes(4, reads=(0, 1)),
        "_C::rms_norm aiter::rmsnorm": passes(5, reads=(1, 2)),
        "_C::fused_add_rms_norm": passes(6, reads=(0, 1, 2), writes=(0, 1)),
        "aiter::add_rmsnorm aiter::rmsnorm2d_fwd_with_add_ck": passes(6, reads=(1, 2, 4), writes=(0, 3)),
    },
    "elementwise": {
        """abs neg sgn sign exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal sin cos tan asin acos atan sinh
        cosh tanh asinh acosh atanh erf erfc erfinv lgamma digamma sigmoid logit ceil floor round trunc frac relu gelu
        silu mish elu leaky_relu softplus hardtanh hardsigmoid hardswish hardshrink softshrink threshold bitwise_not
        log_sigmoid_forward nan_to_num tril triu conj_physical""": elementwise(1),
        """add sub rsub mul div pow fmod remainder floor_divide atan2 hypot copysign xlogy logaddexp maximum minimum
        fmax fmin clamp_min clamp_max bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift
        __lshift_ __rshift_ _prelu_kernel threshold_backward gelu_backward silu_backward mish_backward sigmoid_backward
        tanh_backward logit_backward leaky_relu_backward softplus_backward hardtanh_backward hardsigmoid_backward
        hardswish_backward hardshrink_backward softshrink_backward log_sigmoid_backward mse_loss smooth_l1_loss
        huber_loss binary_cross_entropy""": elementwise(2),
        """addcmul addcdiv lerp clamp mse_loss_backward smooth_l1_loss_backward huber_loss_backward
        binary_cross_entropy_backward""": elementwise(3),
        "elu_backward": elementwise(6),
        "glu_backward": passes(1, reads=(1, 0), writes=(1,)),
        "isnan isinf isposinf isneginf signbit logical_not": elementwise(1, result="bool"),
        "eq ne lt le gt ge logical_and logical_or logical_xor": elementwise(2, result="bool"),
        "where": elementwise(3, mask=0),
        "masked_fill native_dropout_backward _masked_scale": elementwise(3, mask=1),
        "native_dropout _fused_dropout": elementwise(1, more_bytes=1),
        "fill zero normal uniform bernoulli random exponential": streaming.fill,
        "arange": streaming.sequence,
        "_amp_foreach_non_finite_check_and_unscale": streaming.for_each(elementwise(1)),
        "upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact2d": streaming.resized(1),
        "upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d": streaming.resized(1),
        """upsample_nearest1d_backward upsample_nearest2d_backward upsample_nearest3d_backward
        upsample_linear1d_backward upsample_bilinear2d_backward upsample_bicubic2d_backward
        upsample_trilinear3d_backward""": streaming.resized(2),
        "_C::silu_and_mul _C::gelu_and_mul sgl_kernel::silu_and_mul aiter::silu_and_mul": passes(1, reads=(1,)),
        "_C::static_scaled_fp8_quant": passes(1, reads=(1,)),
        "_C::rotary_embedding sgl_kernel::rotary_embedding": None,
    },
    "reduction": {
        "sum nansum mean prod amax amin max min aminmax var std var_mean std_mean": reduction(),
        "argmax argmin": reduction(result=INDEX),
        "all any": reduction(result="bool"),
        "norm linalg_vector_norm": reduction(axes=2),
        "cumsum cumprod _logcumsumexp": passes(1),
        "_softmax _log_softmax": streaming.softmax,
        "_masked_softmax": passes(5, reads=(0, 1)),
        "_softmax_backward_data _log_softmax_backward_data": passes(4, reads=(0, 1)),
        "nll_loss_forward nll_loss2d_forward": streaming.picked_loss(1),
        "nll_loss_backward nll_loss2d_backward": streaming.picked_loss(2),
        "max_pool2d_with_indices": pooling(2, with_indices=True),
        "max_pool3d_with_indices": pooling(3, with_indices=True),
        "avg_pool2d": pooling(2, with_indices=False),
        "avg_pool3d": pooling(3, with_indices=False),
        "_adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d": streaming.resized(1),
        "max_pool2d_with_indices_backward max_pool3d_with_indices_backward": passes(1, reads=(0, 7), writes=(1,)),
        """avg_pool2d_backward avg_pool3d_backward _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward
        adaptive_max_pool2d_backward adaptive_max_pool3d_backward""": passes(1, writes=(1,)),
        "sort topk kthvalue median multinomial bincount histc _unique2 unique_consecutive segment_reduce": None,
    },
    "layout": {
        "copy": moving.copy,
        "cat _cat": moving.concatenate,
        "flip roll": passes(0),
        """reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
        replication_pad3d""": moving.pad,
        """reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward replication_pad1d_backward
        replication_pad2d_backward replication_pad3d_backward""": passes(0, writes=(1,)),
        "im2col col2im unfold_backward _chunk_cat split_with_sizes_copy": None,
    },
    "indexing": {
        "index_select": moving.index_select,
        "gather": moving.gather(2),
        "take": moving.gather(1),
        "index _unsafe_index": moving.index,
        "_index_put_impl": moving.index_put,
        "scatter": moving.scatter(adds=False),
        "scatter_add scatter_reduce": moving.scatter(adds=True),
        "index_copy index_fill": moving.index_update(adds=False),
        "index_add index_reduce": moving.index_update(adds=True),
        "embedding_dense_backward": moving.embedding_backward,
        "_embedding_bag _embedding_bag_forward_only": moving.embedding_bag,
        """embedding _embedding_bag_dense_backward nonzero masked_select masked_scatter repeat_interleave searchsorted
        bucketize grid_sampler_2d grid_sampler_2d_backward _C_cache_ops::reshape_and_cache_flash""": None,
    },
    "optimizer": {
        "_fused_adam _fused_adamw": fused_update(12, states=(2, 3, 4)),
        "_fused_sgd": fused_update(4, states=(2,)),
        "_fused_adagrad": fused_update(6, states=(2,)),
    },
}
# The family of an operator that the table lacks, by the words in its name. The first that matches decides.
_WORDS: tuple[tuple[OperatorFamily, str], ...] = (
    ("communication", r"^(_?c10d\w*|symm_mem|nccl)::|^record_param_comms$"),
    ("convolution", r"^aten::\w*conv(olution|\dd|_)"),
    ("attention", r"(?i)attention|attn|(\b|_)f?mha(\b|_)"),
    ("normalization", r"(?i)(layer|rms|batch|group|instance)_?norm(?!_?linear|_?mlp)"),
    ("product", r"(?i)(?<!fb)gemm|matmul|_mm$"),
)


class Formula(NamedTuple):
    family: OperatorFamily | None  # None if the name does not tell
    cost: Count | None = None


_FORMULAS = {
    name if "::" in name else f"aten::{name}": Formula(family, count)
    for family, rows in _TABLE.items()
    for names, count in rows.items()
    for name in names.split()
}


@lru_cache(maxsize=1 << 14)
def formula_of(name: str) -> Formula:
    if found := _FORMULAS.get(name.removesuffix("_")):
        return found
    if name.startswith("aten::_foreach_"):
        family, single = formula_of(name.replace("_foreach_", "", 1))
        return Formula(family, single and streaming.for_each(single))
    if family := generated_family(name):
        loops = 2 if name.startswith(("triton_red", "triton_per")) else 1
        return Formula(family, None if family in MATRIX_FAMILIES else streaming.generated(loops, slices_buffers(name)))
    return Formula(next((family for family, words in _WORDS if re.search(words, name)), None))


def _are_sound(inputs: tuple[Input, ...]) -> bool:
    """Whether they are possible, and dense. A sparse tensor is one without strides where others have them."""
    values = [each for value in inputs for each in (value if isinstance(value, tuple) else (value,))]
    tensors = [each for each in values if isinstance(each, Tensor) and each.shape]
    return (
        all(abs(each) <= MAX_ELEMENTS for each in values if isinstance(each, int))
        and all(min(each.shape) >= 0 and math.prod(filter(None, each.shape)) < MAX_ELEMENTS for each in tensors)
        and len({each.strides is None for each in tensors}) <= 1
    )


def cost_of(name: str, inputs: tuple[Input, ...] | None, dtype: str | None = None) -> Cost | None:
    """None without a formula, or if the inputs do not tell. `dtype` is that of tensors recorded without one."""
    count = formula_of(name).cost
    if count is None or not inputs or not _are_sound(inputs):
        return None
    try:
        return count(Arguments(inputs, name.endswith("_"), dtype))
    except Unknown:
        return None
