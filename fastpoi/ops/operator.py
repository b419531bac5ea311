"""How an op is registered with torch and called.

An op names its arguments once, in its kernel's signature or in a NamedTuple there. Its schema, the tensors that it
saves and the order of its gradients follow from those names.
"""

import sys
from collections.abc import Callable, Iterable
from functools import cache, wraps
from importlib import import_module
from itertools import compress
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
_ORDINARY = {*_PLAIN, type(None), bool, int, float, str, list, torch.dtype}


class _Layout:
    """Turns arguments, some of which are NamedTuples, into the flat list of their leaves, and back."""

    def __init__(self, fields: dict[str, Any], make: Callable[[list[Any]], Any] = list) -> None:
        self.make, self.nested = make, list[tuple[int, int, _Layout]]()
        self.leaves: dict[str, Any] = {}  # their types, by name
        for index, (name, kind) in enumerate(fields.items()):
            inner = None if kind in _SCHEMA_TYPES else _Layout(get_type_hints(kind), kind._make)
            self.leaves |= {name: kind} if inner is None else inner.leaves
            self.nested += [] if inner is None else [(index, index + len(inner.leaves), inner)]

    def flatten(self, values: Iterable[Any]) -> list[Any]:
        flat = list(values)
        for index, _, inner in self.nested[::-1]:
            flat = flat[:index] + inner.flatten(flat[index]) + flat[index + 1 :]
        return flat

    def group(self, flat: Iterable[Any]) -> Any:
        values = list(flat)
        for index, stop, inner in self.nested:
            values[index:stop] = [inner.group(values[index:stop])]
        return self.make(values)


def is_plain_tensor(x: Tensor) -> bool:
    """Not quantised, sharded or otherwise a subclass."""
    return type(x) in _PLAIN or torch.compiler.is_compiling()


def _needs_dispatcher(flat: list[Any]) -> bool:
    """Whether a compiler, a tracer, a transform or a profiler has to see the op. Its first argument is a tensor."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or torch.autograd._profiler_enabled()
        or not _ORDINARY.issuperset(map(type, flat))
        or flat[0].is_meta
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
        self.kernel, self.layout = kernel, _Layout(fields)
        arguments = ", ".join(f"{_SCHEMA_TYPES[kind]} {leaf}" for leaf, kind in self.layout.leaves.items())
        self.registered = torch.library.custom_op(
            f"fastpoi::{name}",
            lambda *flat: kernel(*self.layout.group(flat)),
            mutates_args=(),
            schema=f"({arguments}) -> {result}",
        )
        self.registered.register_fake(lambda *flat: fake(*self.layout.group(flat)))
        self.dispatched = getattr(torch.ops.fastpoi, name).default

    def __call__(self, *arguments: Any) -> Any:
        flat = self.layout.flatten(arguments)
        return self.dispatched(*flat) if _needs_dispatcher(flat) else self.kernel(*arguments)


def empty_like(x: Tensor) -> Tensor:
    """Contiguous, except that [B, H, n, d] is laid out as [B, n, H, d], so that joining the heads copies nothing."""
    if x.dim() != 4:
        return torch.empty_like(x, memory_format=torch.contiguous_format)
    batch, heads, n, size = x.shape
    return x.new_empty_strided((batch, heads, n, size), (n * heads * size, size, heads * size, 1))


@cache
def launcher(backend: str, family: str, name: str) -> Callable[..., None]:
    """The function that fills an op's buffers. Triton loads at its first use."""
    return getattr(import_module(f"fastpoi.kernels.{family}" if backend == "triton" else "fastpoi.ops.cpu"), name)


class Gradients(dict[str, Any]):
    """Buffers by the name of their argument. It holds those that are wanted; any other is made when it is read."""

    def __init__(self, arguments: list[Any], index: dict[str, int], wanted: Iterable[str]) -> None:
        super().__init__({name: empty_like(arguments[index[name]]) for name in wanted})
        self.arguments, self.index = arguments, index

    def __missing__(self, name: str) -> Tensor | None:
        return None if (argument := self.arguments[self.index[name]]) is None else empty_like(argument)


class FusedOp:
    """A differentiable op with a PyTorch reference, and a kernel for one or both devices.

    Its launchers are `<name>_forward(call, *outputs)` and `<name>_backward(call, outputs, grad, grads)`.

    Args:
        arguments: the NamedTuple of a `call`. It has a field `backend`.
        buffers: the empty outputs. The first is the result, and any other is for the backward pass.
        gradients: the arguments whose gradients the backward launcher writes.
        family: the module of its Triton launchers, by default `name`.
        first_read: the first of the outputs that the backward pass reads, which then must not change in place. Its
            launcher gets None for those before.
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
        first_read: Callable[[Any], int] = lambda call: 1,
        added: str | None = None,
        launchers: tuple[Callable[..., None], Callable[..., None]] | None = None,
    ) -> None:
        self.name, self.family, self.reference, self.buffers = name, family or name, reference, buffers
        self.gradients, self.first_read, self.added, self.launchers = gradients, first_read, added, launchers
        fields = {"call": arguments, "return": list[Tensor]}
        self.layout = _Layout(get_type_hints(arguments), arguments._make)  # type: ignore[attr-defined]
        self.forward = Operator(name, self._run_forward, buffers, fields)
        self.backward = Operator(
            f"{name}_backward",
            lambda call, *rest: self._run_backward(self.layout.flatten(call), call, *rest),
            lambda call, outputs, grad, wanted: list(self._buffers(self.layout.flatten(call), wanted).values()),
            fields | {"outputs": list[Tensor], "grad": Tensor, "wanted": list[bool]},
        )
        self.index = {leaf: number for number, leaf in enumerate(self.layout.leaves)}
        self.tensors = [
            self.index[leaf] for leaf, kind in self.layout.leaves.items() if kind in (Tensor, Tensor | None)
        ]
        self.saved = [number for number in self.tensors if number != self.index.get(added or "")]
        self.differentiable = [self.index[leaf] for leaf in (*gradients, *([added] if added else []))]

        def differentiate_all(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
            found = self._differentiate(ctx, grads[0], [ctx.needs_input_grad[i] for i in self.differentiable])
            return tuple(map(dict(zip(self.differentiable, found, strict=True)).get, range(len(self.index))))

        def remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
            self._remember(ctx, list(inputs), self.layout.group(inputs), output)

        def run(ctx: Any, both: tuple[list[Any], Any], *differentiable: Tensor | None) -> Tensor:
            self._remember(ctx, *both, outputs := self._run_forward(both[1]))
            return outputs[0]

        def differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
            return None, *self._differentiate(ctx, grad, list(ctx.needs_input_grad[1:]))

        self.forward.registered.register_autograd(differentiate_all, setup_context=remember)
        methods = {"forward": staticmethod(run), "backward": staticmethod(differentiate)}
        self.eager = type(name, (torch.autograd.Function,), methods).apply  # type: ignore[attr-defined]

    def __call__(self, call: Any) -> Tensor:
        if call.backend == "reference":
            return self.reference(call)
        flat = self.layout.flatten(call)
        if _needs_dispatcher(flat):
            return self.forward.dispatched(*flat)[0]
        if torch.is_grad_enabled():
            differentiable = [flat[number] for number in self.differentiable]
            if any(x is not None and x.requires_grad for x in differentiable):
                return self.eager((flat, call), *differentiable)
        return self._run_forward(call)[0]

    def _launcher(self, call: Any, direction: str) -> Callable[..., None]:
        if self.launchers is not None:
            return self.launchers[direction == "backward"]
        return launcher(call.backend, self.family, f"{self.name}_{direction}")

    def _run_forward(self, call: Any) -> list[Tensor]:
        outputs = self.buffers(call)
        self._launcher(call, "forward")(call, *outputs)
        return outputs

    def _buffers(self, flat: list[Any], wanted: list[bool]) -> Gradients:
        return Gradients(flat, self.index, compress(self.gradients, wanted))

    def _run_backward(
        self, flat: list[Any], call: Any, outputs: list[Any], grad: Tensor, wanted: list[bool]
    ) -> list[Tensor]:
        grads = self._buffers(flat, wanted)
        self._launcher(call, "backward")(call, [None] * self.first_read(call) + outputs, grad, grads)
        return list(grads.values())

    def _remember(self, ctx: Any, flat: list[Any], call: Any, outputs: list[Tensor]) -> None:
        """It empties `flat` of its tensors."""
        ctx.save_for_backward(*[flat[number] for number in self.saved], *outputs[self.first_read(call) :])
        for number in self.tensors:
            flat[number] = None
        ctx.scalars = flat

    def _differentiate(self, ctx: Any, grad: Tensor, needed: list[bool]) -> list[Tensor | None]:
        """The gradients of the differentiable arguments, or None for those that are not needed."""
        tensors, flat, wanted = ctx.saved_tensors, ctx.scalars.copy(), needed[: len(self.gradients)]
        for number, tensor in zip(self.saved, tensors, strict=False):
            flat[number] = tensor
        if not any(wanted):
            grads = []
        elif torch.is_grad_enabled():
            # The gradient is to be differentiated again, which only the reference allows. Views keep apart the
            # arguments that are one tensor.
            leaves = list(compress(self.differentiable, wanted))
            flat = [x.view_as(x) if number in leaves else x for number, x in enumerate(flat)]
            result, inputs = (
                self.reference(self.layout.group(flat)._replace(backend="reference")),
                [flat[i] for i in leaves],
            )
            grads = list(torch.autograd.grad(result, inputs, grad, create_graph=True, materialize_grads=True))
        else:
            rest = list(tensors[len(self.saved) :]), grad, wanted
            if _needs_dispatcher([grad, *flat]):
                grads = self.backward.dispatched(*flat, *rest)
            else:
                grads = self._run_backward(flat, self.layout.group(flat), *rest)
        found = iter([*grads, grad])
        return [next(found) if is_needed else None for is_needed in needed]
