"""Autocast for the stand-in, with those entries of CUDA's lists that small networks and their losses use."""

from functools import partial

import torch
from torch.utils._pytree import tree_map_only

KEY = "AutocastPrivateUse1"
IN_HALF = """
    addmm baddbmm bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d.input conv_transpose3d.input einsum linear
    matmul mm prelu scaled_dot_product_attention
"""
IN_FLOAT32 = """
    binary_cross_entropy_with_logits cumsum exp group_norm l1_loss layer_norm log log1p log_softmax.int mse_loss
    nll_loss nll_loss2d pow.Tensor_Scalar prod reciprocal rsqrt smooth_l1_loss softmax.int softplus sum sum.dim_IntList
"""


def _run_cast(operator, get_dtype, *args, **kwargs):
    def cast(tensor):
        is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64 and not tensor.is_cpu
        return tensor.to(get_dtype()) if is_eligible else tensor

    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, KEY))):
        return operator(*tree_map_only(torch.Tensor, cast, args), **kwargs)


def register(device_type):
    """Returns the registrations, which last as long as they are referred to."""
    listed, others = torch.library.Library("aten", "IMPL", KEY), torch.library.Library("_", "IMPL", KEY)
    others.fallback(torch.library.fallthrough_kernel)
    for names, get_dtype in (
        (IN_HALF, partial(torch.get_autocast_dtype, device_type)),
        (IN_FLOAT32, lambda: torch.float32),
    ):
        for name in names.split():
            base, _, overload = name.partition(".")
            operator = getattr(getattr(torch.ops.aten, base), overload or "default")
            listed.impl(operator, partial(_run_cast, operator, get_dtype))
    return listed, others
