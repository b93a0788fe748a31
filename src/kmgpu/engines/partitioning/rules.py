"""How to partition the kinds of operation that both frameworks have.

A rule looks at shapes and constant arguments alone, never at the values of a batch or a weight.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Integral

from kmgpu.engines.partitioning.graph import Layout, Node, Partial, Partition, Run, rank_of


def register(table: dict[str, Callable], names: str) -> Callable[[Callable], Callable]:
    """A decorator that enters a rule in an engine's table, for each of the operations named."""

    def decorator(rule: Callable) -> Callable:
        table.update(dict.fromkeys(names.split(), rule))
        return rule

    return decorator


def partition(
    node: Node,
    inputs: Sequence[Layout],
    outputs: Layout | Sequence[Layout],
    run: Run | None = None,
) -> Partition:
    """Inputs that are left out are replicated. A single layout stands for all outputs."""
    if not isinstance(outputs, Sequence):
        outputs = [outputs] * len(node.outputs)
    inputs = [*inputs, *[None] * (len(node.inputs) - len(inputs))]
    return Partition(_with_python_ints(inputs), _with_python_ints(outputs), run)


def _with_python_ints(layouts: Sequence[Layout]) -> tuple[Layout, ...]:
    """An operation may give its axes as NumPy's integers, which would not count as sharded."""
    return tuple(int(layout) if isinstance(layout, Integral) else layout for layout in layouts)


def elementwise(node: Node) -> Iterator[Partition]:
    """An elementwise operation, with NumPy's broadcasting."""
    return over_leading_axes(node, [0] * len(node.inputs), 0)


def over_leading_axes(node: Node, inner: Sequence[int], output_inner: int) -> Iterator[Partition]:
    """The operation works on the last `inner` axes of each input, and broadcasts over the rest."""
    shapes = [value.shape for value in node.inputs[: len(inner)]]
    count = rank_of(node.outputs[0]) - output_inner
    for axis in range(count if None not in shapes else 0):
        inputs = []
        for shape, skipped in zip(shapes, inner, strict=True):
            own = axis - count + len(shape or ()) - skipped
            inputs.append(own if shape and own >= 0 and shape[own] != 1 else None)
        if any(own is not None for own in inputs):
            yield partition(node, inputs, axis)


def along_other_axes(node: Node, axes: Iterable[int], operands: int = 1) -> Iterator[Partition]:
    """The first inputs and the outputs have the same axes, of which the operation changes some."""
    rank = rank_of(node.inputs[0])
    changed = {axis % rank for axis in axes} if rank else set()
    return (partition(node, [axis] * operands, axis) for axis in range(rank) if axis not in changed)


def mapping_axes(
    node: Node, pairs: Iterable[tuple[int, int]], operands: int = 1
) -> list[Partition]:
    """Each pair is an axis of the first inputs, and the axis of the outputs that it becomes."""
    return [partition(node, [axis] * operands, target) for axis, target in pairs]


def reduction(
    node: Node, axes: Iterable[int], partial: Partial | None, keepdims: bool = False
) -> Iterator[Partition]:
    """With no `partial`, the reduced axes cannot be sharded."""
    rank = rank_of(node.inputs[0])
    reduced = {axis % rank for axis in axes} if rank else set()
    for axis in range(rank):
        if axis not in reduced:
            target = axis if keepdims else axis - sum(a < axis for a in reduced)
            yield partition(node, [axis], target)
        elif partial:
            yield partition(node, [axis], partial)


def einsum(node: Node, operands: Sequence[Sequence], result: Sequence) -> Iterator[Partition]:
    """Each axis has a label. A product is linear in each operand, so dropped labels are summed."""
    for label in dict.fromkeys(label for labels in operands for label in labels):
        if all(list(labels).count(label) <= 1 for labels in (*operands, result)):
            inputs = [labels.index(label) if label in labels else None for labels in operands]
            shapes = (value.shape or () for value in node.inputs)
            inputs = [
                None if axis is None or shape[axis] == 1 else axis
                for axis, shape in zip(inputs, shapes, strict=False)
            ]
            yield partition(node, inputs, result.index(label) if label in result else Partial.SUM)


def reshaped_axes(before: Sequence, after: Sequence) -> Iterator[tuple[int, int]]:
    """Pairs of axes that start at the same entry. Equal parts of them hold the same entries."""

    def starts(shape: Sequence) -> dict[int, int]:
        known = range(min(len(shape), [*shape, None].index(None) + 1))
        return {math.prod(shape[:axis]): axis for axis in known if shape[axis] != 1}

    targets = starts(after)
    return ((axis, targets[start]) for start, axis in starts(before).items() if start in targets)
