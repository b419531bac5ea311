"""How an op is registered with torch and called.

An op names its arguments once, in its kernel's signature or in a NamedTuple there. Its schema, the tensors that it
saves and the order of its gradients follow from those names.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cache, wraps
from importlib import import_module
from typing import Any, TypeVar, cast, get_type_hints

import torch
from torch import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])
_PLAIN = (Tensor, torch.nn.Parameter)
_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    list[Tensor]: "Tensor[]",
    list[bool]: "bool[]",
    bool: "bool",
    int: "SymInt",
    float: "float",
    str: "str",
    torch.dtype: "ScalarType",
}


@cache
def _fields(group: Any) -> dict[str, Any]:
    return get_type_hints(group)


def _leaves(fields: dict[str, Any]) -> dict[str, Any]:
    """The type of each argument by its name, with every NamedTuple replaced by its fields."""
    found: dict[str, Any] = {}
    for name, kind in fields.items():
        found |= {name: kind} if kind in _SCHEMA_TYPES else _leaves(_fields(kind))
    return found


def _flatten(values: Iterable[Any]) -> list[Any]:
    flat = []
    for value in values:
        if isinstance(value, tuple):
            flat += _flatten(value)
        else:
            flat.append(value)
    return flat


def _grouper(fields: dict[str, Any], group: Callable[[list[Any]], Any]) -> Callable[[Iterator[Any]], Any]:
    """The inverse of `_flatten`."""
    readers = [next if kind in _SCHEMA_TYPES else _grouper(_fields(kind), kind._make) for kind in fields.values()]
    return lambda flat: group([read(flat) for read in readers])


def _needs_dispatcher(flat: list[Any]) -> bool:
    """Whether a compiler, a tracer, a transform or a profiler has to see the op."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or torch.autograd._profiler_enabled()
        or any(type(x) not in _PLAIN or x.is_meta for x in flat if isinstance(x, Tensor))
    )


def uncompiled(function: _Function) -> _Function:
    """`torch.compiler.disable`, without the second or two that importing the compiler takes where it is not in use."""
    disabled = torch._disable_dynamo(function)

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        in_use = torch.compiler.is_compiling() or "torch._dynamo" in sys.modules
        return (disabled if in_use else function)(*args, **kwargs)

    return cast(_Function, call)


class Operator:
    """`kernel` as torch.ops.fastpoi.<name>. `fake` takes the same arguments, and gives empty results.

    A plain eager call goes straight to `kernel`: the dispatcher costs more than a small kernel, and its first use
    imports the compiler.
    """

    def __init__(
        self, name: str, kernel: Callable[..., Any], fake: Callable[..., Any], fields: dict[str, Any] | None = None
    ) -> None:
        fields = dict(get_type_hints(kernel) if fields is None else fields)
        result = _SCHEMA_TYPES[fields.pop("return")]
        self.kernel, self.leaves, self.group = kernel, _leaves(fields), _grouper(fields, list)
        arguments = ", ".join(f"{_SCHEMA_TYPES[kind]} {leaf}" for leaf, kind in self.leaves.items())
        self.registered = torch.library.custom_op(
            f"fastpoi::{name}",
            lambda *flat: kernel(*self.group(iter(flat))),
            mutates_args=(),
            schema=f"({arguments}) -> {result}",
        )
        self.registered.register_fake(lambda *flat: fake(*self.group(iter(flat))))
        self.dispatched = getattr(torch.ops.fastpoi, name).default

    def __call__(self, *arguments: Any) -> Any:
        flat = _flatten(arguments)
        return self.dispatched(*flat) if _needs_dispatcher(flat) else self.kernel(*arguments)


def empty_like(x: Tensor) -> Tensor:
    """Contiguous, except that [B, H, n, d] is laid out as [B, n, H, d], so that joining the heads copies nothing."""
    if x.dim() != 4:
        return x.new_empty(x.shape)
    batch, heads, n, size = x.shape
    return x.new_empty(batch, n, heads, size).transpose(1, 2)


@cache
def launcher(backend: str, family: str, name: str) -> Callable[..., None]:
    """The function that fills an op's buffers. Triton loads at its first use."""
    return getattr(import_module(f"fastpoi.kernels.{family}" if backend == "triton" else "fastpoi.ops.cpu"), name)


class Gradients(dict[str, Any]):
    """Buffers by the name of their argument. It holds those that are wanted; any other is made when it is read."""

    def __init__(self, arguments: dict[str, Any], wanted: Iterable[str]) -> None:
        super().__init__((name, empty_like(arguments[name])) for name in wanted)
        self.arguments = arguments

    def __missing__(self, name: str) -> Tensor | None:
        return None if self.arguments[name] is None else empty_like(self.arguments[name])


class FusedOp:
    """A differentiable op with a PyTorch reference, and a kernel for one or both devices.

    Its launchers are `<name>_forward(call, *outputs)` and `<name>_backward(call, outputs, grad, grads)`.

    Args:
        arguments: the NamedTuple of a `call`. It has a field `backend`.
        buffers: the empty outputs. The first is the result, and any other is for the backward pass.
        gradients: the arguments whose gradients the backward launcher writes.
        family: the module of its Triton launchers, by default `name`.
        reads_outputs: whether the backward pass needs the outputs, which then must not change in place.
        added: an argument that is added to the result, and so shares its gradient.
        launchers: the forward and the backward one, where those are the same for both devices.
    """

    def __init__(
        self,
        name: str,
        arguments: type,
        reference: Callable[[Any], Tensor],
        buffers: Callable[[Any], list[Tensor]],
        gradients: tuple[str, ...],
        *,
        family: str | None = None,
        reads_outputs: Callable[[Any], bool] = lambda call: False,
        added: str | None = None,
        launchers: tuple[Callable[..., None], Callable[..., None]] | None = None,
    ) -> None:
        self.name, self.family, self.reference, self.buffers = name, family or name, reference, buffers
        self.gradients, self.reads_outputs, self.added, self.launchers = gradients, reads_outputs, added, launchers
        fields = {"call": arguments, "return": list[Tensor]}
        self.forward = Operator(name, self._run_forward, buffers, fields)
        self.backward = Operator(
            f"{name}_backward",
            self._run_backward,
            lambda call, outputs, grad, wanted: list(self._gradient_buffers(call, wanted).values()),
            fields | {"outputs": list[Tensor], "grad": Tensor, "wanted": list[bool]},
        )
        self.names = list(self.forward.leaves)
        self.saved = [
            leaf for leaf, kind in self.forward.leaves.items() if "Tensor" in _SCHEMA_TYPES[kind] and leaf != added
        ]
        self.forward.registered.register_autograd(
            lambda ctx, grads: self._differentiate(ctx, grads[0]), setup_context=self._remember
        )

        def run(ctx: Any, *flat: Any) -> Tensor:
            self._remember(ctx, flat, outputs := self._run_forward(self._group(flat)))
            return outputs[0]

        methods = {"forward": staticmethod(run), "backward": staticmethod(self._differentiate)}
        self.eager = type(name, (torch.autograd.Function,), methods).apply  # type: ignore[attr-defined]

    def __call__(self, call: Any) -> Tensor:
        if call.backend == "reference":
            return self.reference(call)
        flat = _flatten(call)
        if _needs_dispatcher(flat):
            return self.forward.dispatched(*flat)[0]
        if torch.is_grad_enabled() and any(x.requires_grad for x in flat if isinstance(x, Tensor)):
            return self.eager(*flat)
        return self._run_forward(call)[0]

    def _group(self, flat: Iterable[Any]) -> Any:
        return self.forward.group(iter(flat))[0]

    def _launcher(self, call: Any, direction: str) -> Callable[..., None]:
        if self.launchers is not None:
            return self.launchers[direction == "backward"]
        return launcher(call.backend, self.family, f"{self.name}_{direction}")

    def _run_forward(self, call: Any) -> list[Tensor]:
        outputs = self.buffers(call)
        self._launcher(call, "forward")(call, *outputs)
        return outputs

    def _gradient_buffers(self, call: Any, wanted: list[bool]) -> Gradients:
        names = (name for name, is_wanted in zip(self.gradients, wanted, strict=True) if is_wanted)
        return Gradients(dict(zip(self.names, _flatten(call), strict=True)), names)

    def _run_backward(self, call: Any, outputs: list[Tensor], grad: Tensor, wanted: list[bool]) -> list[Tensor]:
        grads = self._gradient_buffers(call, wanted)
        self._launcher(call, "backward")(call, outputs, grad, grads)
        return list(grads.values())

    def _remember(self, ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        given = dict(zip(self.names, inputs, strict=True))
        outputs = output if self.reads_outputs(self._group(inputs)) else []
        ctx.save_for_backward(*(given[name] for name in self.saved), *outputs)
        ctx.scalars = {name: None if isinstance(x, Tensor) else x for name, x in given.items()}

    def _differentiate(self, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors, needed = ctx.saved_tensors, dict(zip(self.names, ctx.needs_input_grad, strict=True))
        given = ctx.scalars | dict(zip(self.saved, tensors, strict=False))
        names = [name for name in self.gradients if needed[name]]
        if not names:
            grads = []
        elif torch.is_grad_enabled():
            # The gradient is to be differentiated again, which only the reference allows. Views keep apart the
            # arguments that are one tensor.
            given |= {name: given[name].view_as(given[name]) for name in names}
            result = self.reference(self._group((given | {"backend": "reference"}).values()))
            leaves = [given[name] for name in names]
            grads = list(torch.autograd.grad(result, leaves, grad, create_graph=True, materialize_grads=True))
        else:
            outputs, wanted = list(tensors[len(self.saved) :]), [needed[name] for name in self.gradients]
            grads = self.backward(self._group(given.values()), outputs, grad, wanted)
        found = {self.added: grad} | dict(zip(names, grads, strict=True))
        return tuple(found[name] if needed[name] and name in found else None for name in self.names)
