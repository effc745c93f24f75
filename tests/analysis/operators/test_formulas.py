"""Each expected figure is worked out from the operator's definition."""

import math
import random

import pytest

from stallwise.analysis.operators.formulas import _FORMULAS, cost_of, formula_of
from stallwise.schemas.timeline import Tensor


def typed(dtype):
    def tensor(*shape, strides=None):
        return Tensor(shape, dtype, strides or tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    return tensor


f32, bf16, i64, i32, mask = map(typed, ("float32", "bfloat16", "int64", "int32", "bool"))
i8, fp8, number = typed("int8"), typed("float8_e4m3fn"), typed("float64")()
WHOLE = Tensor(())  # a `:` in an index
ONE, NONE, BOTH = (1, 1), (0, 0), (True, True, False)
PAIR = (f32(10), f32(2, 3))

# The name, the inputs, and then the operations, the bytes read and the bytes written.
CASES = [
    ("mm", (bf16(2, 3), bf16(3, 5)), 60, 42, 20),
    ("mm", (bf16(2, 3), bf16(3, 5), bf16(2, 5)), 60, 42, 20),
    ("addmm", (f32(5), f32(2, 3), f32(3, 5), 1, 1), 60, 104, 40),
    ("baddbmm", (f32(4, 2, 5), f32(4, 2, 3), f32(4, 3, 5), 0, 1), 240, 336, 160),
    ("addbmm", (f32(2, 5), f32(4, 2, 3), f32(4, 3, 5), 1, 1), 240, 376, 40),
    ("bmm", (f32(4, 2, 3), f32(4, 3, 5, strides=(0, 5, 1))), 240, 156, 160),
    ("mv", (f32(2, 3), f32(3)), 12, 36, 8),
    ("dot", (f32(3), f32(3)), 6, 24, 4),
    ("_int_mm", (i8(2, 3), i8(3, 5)), 60, 21, 40),
    ("_scaled_mm", (fp8(2, 3), fp8(3, 5), f32(), f32(), None, None, 15, False), 60, 21, 20),
    ("_weight_int8pack_mm", (bf16(2, 3), i8(5, 3), bf16(5)), 60, 27, 20),
    ("_grouped_mm", (bf16(8, 3), bf16(4, 3, 5), i32(4)), 240, 168, 80),
    ("_grouped_mm", (bf16(1, 3), bf16(4, 3, 5), i32(4)), 30, 36, 10),
    ("_grouped_mm", (bf16(3, 8), bf16(8, 5), i32(4)), 240, 128, 120),
    ("_cudnn_rnn", (f32(7, 2, 3), (f32(16, 3), f32(16, 4), f32(16), f32(16))), 2 * 14 * 112, 168 + 576, 168),
    ("cudnn_convolution", (f32(2, 4, 8, 8), f32(4, 1, 3, 3), ONE, ONE, ONE, 4), 2 * 512 * 9, 2048 + 144, 2048),
    ("miopen_convolution", (f32(1, 2, 8, 8), f32(6, 2, 1, 1), None, NONE, (2, 2), ONE, 1), 384, 128 + 48, 384),
    ("cudnn_convolution_transpose", (f32(1, 2, 4, 4), f32(2, 3, 2, 2), NONE, NONE, (2, 2), ONE, 1), 768, 224, 768),
    (
        "convolution_backward",
        (f32(2, 4, 8, 8), f32(2, 4, 8, 8), f32(4, 1, 3, 3), (0,), ONE, ONE, ONE, False, NONE, 4, BOTH),
        2 * 2 * 512 * 9,
        2048 + 2048 + 144,
        2048 + 144,
    ),
    ("add", (f32(4, 1), f32(1, 5), 1), 20, 36, 80),
    ("add", (bf16(4, 5), f32(4, 5), 1), 20, 120, 80),
    ("add_", (bf16(4, 5), f32(4, 5), 1), 20, 120, 40),
    ("add", (f32(4, 5), f32(4, 5), 1, bf16(0)), 20, 160, 40),
    ("mul", (bf16(4, 5), number), 20, 40, 40),
    ("mul", (i64(4, 5), number), 20, 160, 80),
    ("mul", (f32(4, 5, strides=(0, 1)), f32(4, 5)), 20, 100, 80),
    ("mul", (mask(4, 5), i64()), 20, 20, 160),
    ("pow", (2, f32(4, 5)), 20, 80, 80),
    ("gt", (f32(4, 5), 0), 20, 80, 20),
    ("where", (mask(5), bf16(4, 5), bf16()), 20, 45, 40),
    ("masked_fill_", (f32(4, 5), mask(1, 5), None), 20, 85, 80),
    ("native_dropout", (bf16(4, 5), 0.1, True), 20, 40, 60),
    ("fill_", (f32(4, 5), 0), 0, 0, 80),
    ("arange", (2, 11, 2, i64(0)), 0, 0, 40),
    ("upsample_nearest2d", (f32(1, 2, 3, 3), (6, 6), 2.0, 2.0), 72, 72, 288),
    ("sum", (f32(4, 5, 6), (0, -1), False, None), 120, 480, 20),
    ("sum", (f32(4, 5), (), False, None), 20, 80, 4),
    ("max", (f32(4, 5),), 20, 80, 4),
    ("argmax", (f32(4, 5), 1, False), 20, 80, 32),
    ("linalg_vector_norm", (f32(4, 5), 2, (0,), False, None), 20, 80, 20),
    ("_softmax", (bf16(4, 5), -1, True), 100, 40, 80),
    ("_softmax_backward_data", (f32(4, 5), f32(4, 5), -1, 6), 80, 160, 80),
    ("nll_loss_forward", (f32(4, 50000), i64(4), None, 1, -100), 4, 32, 16),
    ("max_pool2d_with_indices", (f32(1, 1, 8, 8), (3, 3), (2, 2), ONE, ONE, False), 144, 256, 192),
    ("avg_pool2d", (f32(1, 1, 7, 7), (2,), (), (0,), True, True, None), 64, 196, 64),
    ("native_layer_norm", (bf16(4, 5), (5,), bf16(5), None, 1e-5), 100, 50, 40),
    ("native_layer_norm_backward", (f32(4, 5), f32(4, 5), (5,), f32(4), f32(4), None, None, BOTH), 160, 160, 80),
    ("copy_", (bf16(4, 5), f32(4, 5), False), 0, 80, 40),
    ("cat", ((f32(2, 5), f32(4, 5)), 0), 0, 120, 120),
    ("reflection_pad2d", (f32(1, 2, 4), (1, 1, 0, 1)), 0, 32, 72),
    ("index_select", (f32(50000, 8), 0, i64(3)), 0, 120, 96),
    ("index_select", (f32(2, 8), 0, i64(100)), 0, 864, 3200),
    ("gather", (f32(50000, 8), 0, i64(3, 8, strides=(1, 0)), False), 0, 120, 96),
    ("scatter_add_", (f32(50000, 8), 0, i64(3, 8, strides=(1, 0)), f32(3, 8)), 24, 216, 96),
    ("index_add_", (f32(2, 8), 0, i64(100), f32(100, 8), 1), 800, 4064, 64),
    ("index", (f32(7, 50000), (WHOLE, i64(3))), 0, 108, 84),
    ("_index_put_impl_", (f32(50000, 8), (i64(3),), f32(3, 8), True, False), 24, 216, 96),
    ("embedding_dense_backward", (f32(3, 8), i64(3), 50000, -1, False), 24, 120, 96),
    ("_foreach_addcdiv_", (PAIR, PAIR, PAIR, (0.1, 0.2)), 16, 192, 64),
    ("_foreach_mul_", (PAIR, f32()), 16, 64, 64),
    ("_foreach_norm", (PAIR, 2, None), 16, 64, 8),
    ("_fused_adamw_", (PAIR, PAIR, PAIR, PAIR, (), (f32(), f32()), 0.1), 192, 256, 192),
]


@pytest.mark.parametrize(("name", "inputs", "flops", "read", "written"), CASES)
def test_work(name, inputs, flops, read, written):
    cost = cost_of(f"aten::{name}", inputs)
    assert (cost.flops, cost.read_bytes, cost.written_bytes) == (flops, read, written)


def flash(queries, keys, causal, left=None, right=None, key_heads=4):
    query, key = bf16(1, queries, 4, 8), bf16(1, keys, key_heads, 8)
    inputs = (query, key, key, None, None, queries, keys, 0.0, causal, False, 0.125, left, right)
    return "aten::_flash_attention_forward", inputs


def efficient(queries, keys, mask_type):
    query, key = bf16(1, queries, 4, 8), bf16(1, keys, 4, 8)
    return "aten::_efficient_attention_forward", (query, key, key, *[None] * 5, 0.0, mask_type, False)


def packed(tokens, sequences, longest):
    query, offsets = bf16(tokens, 4, 8), i32(sequences + 1)
    inputs = (query, query, query, offsets, offsets, longest, longest, 0.0, 0.125, False, -1, -1)
    return "flash_attn::_flash_attn_varlen_forward", inputs


@pytest.mark.parametrize(
    ("operator", "pairs"),
    [
        (flash(10, 30, False), 300),
        (flash(10, 30, False, key_heads=1), 300),
        (flash(10, 10, True), 50),
        (flash(10, 30, True), 250),  # the diagonal ends at the last key
        (flash(30, 10, True), 50),
        (efficient(10, 30, 1), 50),  # and here it begins at the first
        (efficient(30, 10, 1), 250),
        (efficient(10, 30, 2), 250),
        (flash(100, 100, True, left=10), 950),
        (flash(100, 100, False, left=10, right=10), 1900),
        (packed(30, 1, 64), 900),
        (packed(30, 3, 10), 300),
    ],
)
def test_attention_counts_the_pairs_that_its_mask_leaves(operator, pairs):
    assert cost_of(*operator).flops == pairs * 4 * 8 * 4


def test_shared_keys_are_read_once():
    assert cost_of(*flash(10, 30, False, key_heads=1)).read_bytes == 2 * 8 * (10 * 4 + 30 + 30)


def test_a_generated_kernel_moves_its_buffers():
    cost = cost_of("triton_red_fused_add_split_0", (bf16(4, 8), f32(8), bf16(4, 8), 4, 8))
    assert (cost.read_bytes, cost.written_bytes) == (96, 64)


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("aten::mm", None),
        ("aten::mm", (f32(2, 3),)),
        ("aten::mm", (f32(2, 3), f32(4, 5))),
        ("aten::mm", (f32(-2, 3), f32(3, 5))),
        ("aten::mm", (f32(2**40, 2**40), f32(2**40, 5))),
        ("aten::mm", (f32(), f32())),  # as torch.profiler gives nested tensors
        ("aten::addmm", (f32(5), Tensor((2, 3), "float32"), f32(3, 5), 1, 1)),  # sparse
        ("aten::add_", (f32(2, 3), Tensor((2, 3), "float32"), 1)),
        ("aten::add", (f32(2, 3), f32(4, 3), 1)),
        ("aten::add", (f32(2, 3),)),
        ("aten::sum", (f32(2, 3), None, None, None)),  # the scalars were not recorded
        ("aten::cudnn_convolution", (f32(1, 2, 8, 8), f32(6, 2, 1, 1), None, None, None, None)),
        ("aten::cudnn_convolution", (f32(1, 2, 8, 8), f32(6, 2, 1, 1), NONE, NONE, ONE, 1)),
        ("aten::index", (f32(9, 9), (mask(9),))),
        ("aten::_foreach_add_", (None, None, 1)),
        ("aten::linear", (f32(2, 3), f32(5, 3), None)),
        ("triton_poi_fused_embedding_0", (i64(3), f32(50000, 8), f32(3, 8), 24)),
        ("aten::_flash_attention_forward", (bf16(1, 10, 4, 8),) * 3),  # it may be causal
        packed(25, 3, 10),
    ],
)
def test_inputs_that_do_not_tell_give_no_formula(name, inputs):
    assert cost_of(name, inputs) is None


def test_bytes_need_a_type():
    inputs = (Tensor((2, 3)), Tensor((3, 5)))
    assert cost_of("aten::mm", inputs).flops == 60 and math.isnan(cost_of("aten::mm", inputs).bytes)
    assert cost_of("aten::mm", inputs, "float16").bytes == 62


def test_no_inputs_crash_a_formula_or_make_it_negative():
    odd = [None, 0, 1, -1, 7, 0.5, True, (), NONE, (-9, -9), (0.5,), BOTH, PAIR, (WHOLE,), WHOLE, f32(), f32(0), i64(3)]
    odd += [f32(0, 0), f32(3, 3), f32(3, 0, 3), f32(3, 3, 3), f32(3, 3, 3, 3), f32(0, 0, 0, 0), Tensor((3, 3))]
    draw = random.Random(0)
    trials = [(f"aten::{name}", inputs) for name, inputs, *_ in CASES] + [flash(4, 4, True), packed(30, 3, 10)]
    trials += [(name, tuple(draw.choices(odd, k=12))) for name in _FORMULAS]
    for name, inputs in trials:
        for _ in range(40):
            changed = tuple(draw.choice(odd) if draw.random() < 0.25 else each for each in inputs)
            cost = cost_of(name, changed)
            assert cost is None or not any(each < 0 for each in (cost.flops, cost.read_bytes, cost.written_bytes))


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("aten::_foreach_norm", "reduction"),
        ("aten::_conv_depthwise2d", "convolution"),
        ("vllm::unified_attention_with_output", "attention"),
        ("c10d::allreduce_", "communication"),
        ("fbgemm::permute_2D_sparse_data", None),
        ("triton_poi_fused_addmm_gelu_3", "elementwise"),
        ("triton_poi_fused__to_copy_transpose_1", "layout"),
        ("triton_poi_fused_0", "elementwise"),
        ("triton_per_fused_add_native_layer_norm_2", "normalization"),
        ("triton_red_fused__log_softmax_5", "reduction"),
        ("triton_poi_fused_embedding_0", "indexing"),
        ("triton_tem_fused_mm_0", "product"),
        ("triton_tem_fused_flex_attention_1", "attention"),
        ("triton_permute_kernel", None),
    ],
)
def test_families_by_name(name, family):
    assert formula_of(name).family == family
