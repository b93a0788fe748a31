"""How each of JAX's primitives can be partitioned. Others get the gathered batch."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kmgpu.engines.jax.partitioning.equation import Equation, copy_of
from kmgpu.engines.partitioning import rules
from kmgpu.engines.partitioning.graph import Partial, Partition
from kmgpu.engines.partitioning.rules import partition
from kmgpu.engines.protocol import Tensor

RULES: dict[str, Callable[[Equation], Iterable[Partition]]] = {}
rule = functools.partial(rules.register, RULES)

rule("""
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp
    complex conj convert_element_type copy cos cosh digamma div eq eq_to erf erf_inv erfc exp exp2
    expm1 floor ge gt igamma igammac imag integer_pow is_finite le le_to lgamma log log1p log2
    logistic lt lt_to max min mul ne neg nextafter not one_minus_square or polygamma pow real
    reduce_precision rem round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical
    sign sin sinh sqrt square sub tan tanh xor
""")(lambda eqn: rules.elementwise(eqn.node))

# The inputs in which each is linear. A group of several is a sum of them.
LINEAR_IN: dict[str, Callable[[int], tuple[tuple[int, ...], ...]]] = {
    **dict.fromkeys(
        """broadcast_in_dim convert_element_type copy div dynamic_slice neg reduce_sum reshape rev
        slice split squeeze transpose unstack""".split(),  # noqa: SIM905
        lambda count: ((0,),),
    ),
    **dict.fromkeys(
        ["add", "add_any", "concatenate", "pad", "stack", "sub"],
        lambda count: (tuple(range(count)),),
    ),
    **dict.fromkeys(["dot_general", "mul"], lambda count: ((0,), (1,))),
    "dynamic_update_slice": lambda count: ((0, 1),),
    "scatter-add": lambda count: ((0, 2),),
    "select_n": lambda count: (tuple(range(1, count)),),
}


@rule("bitcast_convert_type")
def _bitcast(eqn: Equation) -> list[Partition]:
    shared = min(len(eqn.shape(0)), len(eqn.result_shape))
    return rules.mapping_axes(eqn.node, ((axis, axis) for axis in range(shared)))


@rule("broadcast_in_dim")
def _broadcast(eqn: Equation) -> Iterator[Partition]:
    sources = {
        new: old for old, new in enumerate(eqn["broadcast_dimensions"]) if eqn.shape(0)[old] != 1
    }
    for axis in range(len(eqn.result_shape)):
        yield partition(eqn.node, [sources.get(axis)], axis, eqn.with_shard_length("shape", axis))


@rule("iota")
def _iota(eqn: Equation) -> list[Partition]:
    axes = [axis for axis in range(len(eqn.result_shape)) if axis != eqn["dimension"]]
    return [partition(eqn.node, [], axis, eqn.with_shard_length("shape", axis)) for axis in axes]


@rule("reshape")
def _reshape(eqn: Equation) -> Iterator[Partition]:
    order = eqn["dimensions"] or range(len(eqn.shape(0)))
    before = [eqn.shape(0)[axis] for axis in order]
    for axis, target in rules.reshaped_axes(before, eqn.result_shape):
        yield partition(eqn.node, [order[axis]], target, eqn.with_shard_length("new_sizes", target))


@rule("transpose")
def _transpose(eqn: Equation) -> list[Partition]:
    return rules.mapping_axes(eqn.node, ((old, new) for new, old in enumerate(eqn["permutation"])))


@rule("stack")
def _stack(eqn: Equation) -> list[Partition]:
    pairs = [(axis, axis + (axis >= eqn["axis"])) for axis in range(len(eqn.shape(0)))]
    return rules.mapping_axes(eqn.node, pairs, len(eqn.node.inputs))


RULES["unstack"] = lambda eqn: rules.reduction(eqn.node, [eqn["axis"]], None)
RULES["squeeze"] = lambda eqn: rules.reduction(eqn.node, eqn["dimensions"], None)
RULES["rev"] = lambda eqn: rules.along_other_axes(eqn.node, eqn["dimensions"])
RULES["fft"] = lambda eqn: rules.along_other_axes(eqn.node, range(-len(eqn["fft_lengths"]), 0))

_REDUCTIONS = {
    "reduce_and": Partial.ALL,
    "reduce_max": Partial.MAX,
    "reduce_min": Partial.MIN,
    "reduce_or": Partial.ANY,
    "reduce_sum": Partial.SUM,
}


@rule("argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum")
def _reduction(eqn: Equation) -> Iterable[Partition]:
    partial = _REDUCTIONS.get(eqn.node.kind)
    is_bitwise = partial in (Partial.ALL, Partial.ANY) and eqn.eqn.outvars[0].aval.dtype != bool
    return rules.reduction(eqn.node, eqn["axes"], None if is_bitwise else partial)


@rule("cumlogsumexp cummax cummin cumprod cumsum split top_k")
def _along_axis(eqn: Equation) -> Iterable[Partition]:
    return rules.along_other_axes(eqn.node, [eqn["axis"]])


@rule("concatenate sort")
def _along_dimension(eqn: Equation) -> Iterable[Partition]:
    return rules.along_other_axes(eqn.node, [eqn["dimension"]], len(eqn.node.inputs))


@rule("tile")
def _tile(eqn: Equation) -> Iterable[Partition]:
    return rules.along_other_axes(eqn.node, [a for a, n in enumerate(eqn["reps"]) if n != 1])


@rule("pad")
def _pad(eqn: Equation) -> Iterable[Partition]:
    padded = [axis for axis, amounts in enumerate(eqn["padding_config"]) if any(amounts)]
    return rules.along_other_axes(eqn.node, padded)


@rule("dynamic_slice dynamic_update_slice slice")
def _slice(eqn: Equation) -> Iterator[Partition]:
    """An axis can stay sharded if the slice takes all of it."""
    sizes = {"slice": "limit_indices", "dynamic_slice": "slice_sizes"}.get(eqn.node.kind)
    for axis, length in enumerate(eqn.result_shape if sizes else eqn.shape(1)):
        if length == eqn.shape(0)[axis] and sizes:
            yield partition(eqn.node, [axis], axis, eqn.with_shard_length(sizes, axis))
        elif length == eqn.shape(0)[axis]:
            yield partition(eqn.node, [axis, axis], axis)
        elif length == 1 and eqn.node.kind == "slice" and eqn.node.outputs[0].is_float:
            run = functools.partial(_entry_from_its_owner, eqn, axis)
            yield Partition((axis,), (Partial.SUM,), run, masked=())


def _entry_from_its_owner(
    eqn: Equation, axis: int, replica: Any, inputs: list[Tensor]
) -> list[Tensor]:
    """Takes one sample from the replica that has it. The others add zeros to the sum."""
    starts, limits = list(eqn["start_indices"]), list(eqn["limit_indices"])
    owner, starts[axis] = divmod(starts[axis], inputs[0].shape[axis])
    limits[axis] = starts[axis] + 1
    entry = jax.lax.slice(inputs[0], starts, limits, eqn["strides"])
    is_owner = replica.collectives.select_by_rank(np.arange(eqn.sharding.replicas) == owner)
    return [jnp.where(is_owner, entry, 0)]


@rule("dot_general")
def _product(eqn: Equation) -> Iterable[Partition]:
    summed, batched = eqn["dimension_numbers"]
    operands, kept = [], []
    for side in range(2):
        shared = {axis: ("sum", i) for i, axis in enumerate(summed[side])}
        shared |= {axis: ("batch", i) for i, axis in enumerate(batched[side])}
        labels = [shared.get(axis, (str(side), axis)) for axis in range(len(eqn.shape(side)))]
        operands.append(labels)
        kept += [label for label in labels if label[0] == str(side)]
    return rules.einsum(
        eqn.node, operands, [*(("batch", i) for i in range(len(batched[0]))), *kept]
    )


@rule("conv_general_dilated")
def _convolution(eqn: Equation) -> Iterator[Partition]:
    """In a kernel's gradient, the samples take the place of the input's features."""
    inputs, kernel, outputs = eqn["dimension_numbers"]
    if eqn["batch_group_count"] == 1:
        yield partition(eqn.node, [inputs[0]], outputs[0])
    if eqn["feature_group_count"] == 1:
        yield partition(eqn.node, [inputs[1], kernel[1]], Partial.SUM)


@rule("""reduce_window reduce_window_max reduce_window_min reduce_window_sum select_and_gather_add
    select_and_scatter_add""")
def _pooling(eqn: Equation) -> Iterable[Partition]:
    names = ("window_dimensions", "window_strides", "base_dilation")
    settings = [eqn.eqn.params[name] for name in names if name in eqn.eqn.params]
    changed = [axis for values in settings for axis, value in enumerate(values) if value != 1]
    changed += [axis for axis, amounts in enumerate(eqn["padding"]) if any(amounts)]
    return rules.along_other_axes(eqn.node, changed, sum(bool(v.shape) for v in eqn.node.inputs))


@rule("gather")
def _gather(eqn: Equation) -> Iterator[Partition]:
    numbers, sizes = eqn["dimension_numbers"], eqn["slice_sizes"]
    paired = dict(
        zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    looked_up = [a for a in range(len(eqn.result_shape)) if a not in numbers.offset_dims]
    for axis, target in enumerate(looked_up):
        yield partition(eqn.node, [paired.get(axis), axis], target)
    dropped = {*numbers.collapsed_slice_dims, *numbers.operand_batching_dims}
    sliced = [axis for axis in range(len(sizes)) if axis not in dropped]
    for axis, target in zip(sliced, numbers.offset_dims, strict=True):
        if sizes[axis] == eqn.shape(0)[axis] and axis not in numbers.start_index_map:
            yield partition(eqn.node, [axis], target, eqn.with_shard_length("slice_sizes", axis))


@rule("scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub")
def _scatter(eqn: Equation) -> Iterator[Partition]:
    """The inputs are the operand, the indices and the updates."""
    numbers, updates = eqn["dimension_numbers"], eqn.shape(2)
    paired = dict(
        zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    scattered = [axis for axis in range(len(updates)) if axis not in numbers.update_window_dims]
    for axis, source in enumerate(scattered):
        if axis in paired:
            yield partition(eqn.node, [paired[axis], axis, source], paired[axis])
        elif eqn.node.kind == "scatter-add" and eqn.node.outputs[0].is_float:
            # Padding repeats an index.
            run = copy_of(eqn.eqn, unique_indices=False, indices_are_sorted=False)
            yield partition(eqn.node, [Partial.SUM, axis, source], Partial.SUM, run)
    dropped = {*numbers.inserted_window_dims, *numbers.operand_batching_dims}
    windows = [axis for axis in range(len(eqn.shape(0))) if axis not in dropped]
    for axis, source in zip(windows, numbers.update_window_dims, strict=True):
        if (
            updates[source] == eqn.shape(0)[axis]
            and axis not in numbers.scatter_dims_to_operand_dims
        ):
            yield partition(eqn.node, [axis, None, source], axis)


@rule("dot_product_attention_bwd_wrapper dot_product_attention_fwd_wrapper")
def _fused_attention(eqn: Equation) -> list[Partition]:
    """cuDNN's attention. An unused argument is empty, and a bias may serve all samples."""

    def layout(shape: tuple | None) -> int | None:
        return 0 if shape and shape[0] == eqn.shape(0)[0] else None

    inputs, outputs = (
        [layout(v.shape) for v in side] for side in (eqn.node.inputs, eqn.node.outputs)
    )
    summed = [Partial.SUM if own is None else own for own in outputs]
    return [Partition(tuple(inputs), tuple(summed))]


@rule("kmgpu_per_sample")
def _per_sample(eqn: Equation) -> list[Partition]:
    return [Partition((0,) * len(eqn.node.inputs), (0,) * len(eqn.node.outputs))]


@rule("custom_lin")
def _forward_mode_of_custom_vjp(eqn: Equation) -> list[Partition]:
    """JAX would raise this only after kmgpu had warned of gathering the batch."""
    raise TypeError("can't apply forward-mode autodiff (jvp) to a custom_vjp function.")
