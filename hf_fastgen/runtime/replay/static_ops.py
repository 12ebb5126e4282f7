"""`StaticOps`: puts the ops of fixed shape on the tape, as torch's dispatcher sees them."""

import functools
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hf_fastgen.runtime.replay.tape import Buffer, Op, Value, View, Weight, leaves, mapped
from hf_fastgen.utils.device import has_kernel, has_own_kernel
from hf_fastgen.utils.quantized import is_wrapper
from hf_fastgen.utils.reason import Reason

aten = torch.ops.aten
HOST_READ = "the model reads a tensor's values on the host"


class _Traits(NamedTuple):
    is_composite: bool  # it is made of other ops, on the backends that have no kernel for it
    is_view: bool
    is_random: bool
    depends_on_data: bool
    mutated: tuple[tuple[int, str], ...]  # the positions and names of the arguments that it writes


@functools.cache
def _traits_of(op: Any) -> _Traits:
    arguments = enumerate(op._schema.arguments)
    is_view = op.is_view or op is aten._unsafe_view.default or torch.Tag.inplace_view in op.tags
    return _Traits(
        is_composite=has_kernel(op, "CompositeImplicitAutograd"),
        is_view=is_view and op.overloadpacket not in (aten.resize_, aten.set_, aten.lift_fresh),
        is_random=torch.Tag.nondeterministic_seeded in op.tags and "attention" not in op.name(),
        depends_on_data=torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags,
        mutated=tuple((place, arg.name) for place, arg in arguments if arg.alias_info and arg.alias_info.is_write),
    )


def storage_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, torch.Tensor)]


class StaticOps(TorchDispatchMode):
    """It keeps no tensor alive, so a recorded step needs no more memory than any other."""

    def __init__(self, weights: list[torch.Tensor]) -> None:
        super().__init__()
        self.ops: list[Op] = []
        self.failure: Reason | None = None
        self._weights = {id(weight): Weight(position) for position, weight in enumerate(weights)}
        self._weights_by_storage = {storage_of(weight): self._weights[id(weight)] for weight in weights}
        self.buffers: dict[int, Buffer] = {}  # by storage. A later one may take the address of an earlier one
        # Within an eager op nothing is recorded, and these say what it did.
        self.is_in_eager_op = False
        self.written: list[int] = []
        self.has_read = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first recording would import the compiler, which takes a second

    def fail(self, text: str) -> None:
        self.failure = self.failure or Reason(text)

    def weight_of(self, tensor: torch.Tensor) -> Weight | None:
        return self._weights.get(id(tensor))

    def view_of(self, tensor: torch.Tensor) -> View:
        storage = storage_of(tensor)
        if (buffer := self.buffers.get(storage)) is None:
            buffer = self._new_buffer(tensor)
            buffer.weight = self._weights_by_storage.get(storage)
            if buffer.weight is None:
                self.fail("the model uses a tensor that is neither an input nor a weight, such as autocast's copy")
        return View(buffer, tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def new_view(self, tensor: torch.Tensor) -> View:
        self._new_buffer(tensor)
        return self.view_of(tensor)

    def _new_buffer(self, tensor: torch.Tensor) -> Buffer:
        storage = tensor.untyped_storage()
        buffer = self.buffers[storage._cdata] = Buffer(storage.nbytes(), tensor.device)
        return buffer

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if types and any(map(is_wrapper, types)):
            return NotImplemented  # the quantized weight takes the op, and those that it runs come back here
        kwargs, traits = kwargs or {}, _traits_of(op)
        # In inference mode an op such as `reshape` arrives whole. So does `linear` on mps, which has a kernel for it.
        if traits.is_composite and not self.failure and not _runs_whole(op, args):
            with self:
                return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if traits.is_view or self.failure:
            return op(*args, **kwargs)
        written = [args[place] if place < len(args) else kwargs.get(name) for place, name in traits.mutated]
        has_read = traits.depends_on_data and not (op is aten.index.Tensor and _are_indices(args[1]))
        if traits.is_random:
            self.fail("the model draws random numbers")
        if self.is_in_eager_op:
            self.written += map(storage_of, _tensors_in(written))
            self.has_read |= has_read
            return op(*args, **kwargs)
        if has_read:
            self.fail(HOST_READ if torch.Tag.data_dependent_output in op.tags else "a shape depends on the data")
        if op is aten.lift_fresh.default:  # made from Python's numbers
            view = self.new_view(args[0])
            self.ops.append(Op(aten.clone.default, (args[0].clone(),), {}, [], [view.buffer], [view]))
            return args[0]
        return self._record(op, args, kwargs, _tensors_in(written) if written else [])

    def _record(self, op: Any, args: tuple, kwargs: dict, written: list[torch.Tensor]) -> Any:
        reads: list[Buffer | Value] = []

        def frozen(leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return leaf
            view = self.view_of(leaf)
            reads.append(view.buffer)
            return view

        recorded = Op(op, mapped(args, frozen), mapped(kwargs, frozen), reads, [])
        before = [self.view_of(tensor) for tensor in written]
        result = op(*args, **kwargs)
        if any(view.buffer.weight or view != self.view_of(new) for view, new in zip(before, written, strict=True)):
            self.fail("the model changes its own tensors in a step")
        if not written:
            for tensor in result if isinstance(result, tuple | list) else [result]:
                is_new = isinstance(tensor, torch.Tensor) and self.buffers.get(storage_of(tensor)) not in reads
                recorded.results.append(self.new_view(tensor) if is_new else None)
        recorded.writes += [view.buffer for view in (*before, *recorded.results) if view is not None]
        self.ops.append(recorded)
        return result


def _runs_whole(op: Any, args: tuple) -> bool:
    return any(has_own_kernel(op, tensor.device) for tensor in _tensors_in(args))


def _are_indices(tensors: list[torch.Tensor | None]) -> bool:
    return all(tensor is None or tensor.dtype not in (torch.bool, torch.uint8) for tensor in tensors)
