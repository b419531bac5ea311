"""How an op is registered with torch and called."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

_PLAIN = (Tensor, torch.nn.Parameter)


def operator(
    name: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    schema: str | None = None,
    gradient: tuple[Callable[..., None], Callable[..., Any]] | None = None,
) -> Callable[..., Any]:
    """Register `kernel` as torch.ops.fastpoi.<name>, and return the function that calls it.

    `gradient` is the `setup_context` and `backward` of `register_autograd`. A plain eager call goes straight to the
    same functions: the dispatcher costs more than a small kernel, and its first use imports the compiler.
    """
    registered = torch.library.custom_op(f"fastpoi::{name}", kernel, mutates_args=(), schema=schema)
    registered.register_fake(fake)
    dispatched, differentiable = getattr(torch.ops.fastpoi, name).default, None
    if gradient is not None:
        remember, differentiate = gradient
        registered.register_autograd(differentiate, setup_context=remember)

        def forward(ctx: Any, *inputs: Any) -> Any:
            remember(ctx, inputs, output := kernel(*inputs))
            return output

        methods = {"forward": staticmethod(forward), "backward": staticmethod(once_differentiable(differentiate))}
        differentiable = type(name, (torch.autograd.Function,), methods).apply  # type: ignore[attr-defined]

    def call(*inputs: Any) -> Any:
        if torch.compiler.is_compiling() or _is_watched():
            return dispatched(*inputs)
        needs_gradient = False
        for x in inputs:
            if isinstance(x, Tensor):
                if type(x) not in _PLAIN or x.is_meta:
                    return dispatched(*inputs)
                needs_gradient |= x.requires_grad
        if needs_gradient and torch.is_grad_enabled():
            return (differentiable or dispatched)(*inputs)
        return kernel(*inputs)

    return call


def _is_watched() -> bool:
    """Whether a tracer, a transform or a profiler needs to see the op."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or torch.autograd._profiler_enabled()
    )
