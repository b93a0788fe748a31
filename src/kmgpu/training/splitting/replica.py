"""Runs an unchanged model on one replica's shard, with the result it has on the whole batch.

Code runs either *split*, on the shard, or *whole*, on the gathered batch, where every replica
computes the same. Most layers run split. BatchNormalization does too, and exchanges statistics.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import keras
from keras import ops

from kmgpu.engines.protocol import Collectives, Tensor, Tree
from kmgpu.keras_hooks import Interceptor, all_layers, reduction_axes
from kmgpu.training.errors import SplitError
from kmgpu.training.splitting.attributes import KeepingAttributes
from kmgpu.training.splitting.batch_norm import global_moments, local_moments
from kmgpu.training.splitting.known import is_stock
from kmgpu.training.splitting.losses import ShardLoss
from kmgpu.training.splitting.plan import CallKey, DrawKey, Plan
from kmgpu.training.splitting.randomness import Draw, quantile_of_each_row, seed_for_replica
from kmgpu.training.splitting.rows import Rows, entries_per_row

_ROW_SUM_REGULARIZERS = (keras.regularizers.L1, keras.regularizers.L2, keras.regularizers.L1L2)


class Crossing(NamedTuple):
    """Tensors that went into a layer or came out of it."""

    key: CallKey
    layer: keras.Layer
    maker: keras.Layer | None  # whose code ran last before
    tensors: list[Any]
    split: bool


class Replica(Interceptor):
    """One trace of the model. With no plan, nothing is split."""

    def __init__(
        self,
        model: keras.Model,
        collectives: Collectives,
        rows: int,
        plan: Plan | None,
        *,
        local_batch_norm: bool = False,
        fixed_randomness: bool = False,
        global_generator: keras.random.SeedGenerator | None = None,
    ) -> None:
        layers = all_layers(model)
        keeping = KeepingAttributes(collectives, [x for x in layers if not is_stock(x)])
        self.rows = Rows(cast(Collectives, keeping), rows)
        self.shard_loss = ShardLoss(self.rows)
        self.split = plan is not None
        self.crossings: list[Crossing] = []
        self.losses: list[tuple[keras.Layer, Any]] = []
        self.loss_makers: list[keras.Layer] = []
        self.local_state: set[int] = set()  # ids of variables that each replica writes differently
        self.shared_draws: set[DrawKey] = set()
        self.stack: list[keras.Layer] = []
        self._members = set(map(id, layers))
        self._outputs_key: CallKey = (id(model), 0, "out")
        self._plan = plan or Plan()
        self._local_batch_norm = local_batch_norm
        self._fixed_randomness = fixed_randomness
        self._global_generator = global_generator
        self._sealed = plan is None  # whole, and so are the layers it calls
        self._calls: Counter[int] = Counter()
        self._draws: Counter[int] = Counter()
        self._activity_loss_is_next = False
        self._drawing_shared = False

    @contextlib.contextmanager
    def whole_batch(self) -> Iterator[None]:
        """For code that has been given gathered tensors."""
        with self._mode(split=False, sealed=True):
            yield

    @contextlib.contextmanager
    def _mode(self, split: bool, sealed: bool) -> Iterator[None]:
        outer = self.split, self._sealed
        self.split, self._sealed = split, sealed
        try:
            yield
        finally:
            self.split, self._sealed = outer

    def call_layer(self, proceed: Callable, layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        if self._is_part_of_its_caller(layer):
            return proceed(layer, *args, **kwargs)
        count = self._calls[id(layer)]
        self._calls[id(layer)] += 1
        key_in: CallKey = (id(layer), count, "in")
        key_out: CallKey = (id(layer), count, "out")
        self._record(key_in, layer, (args, kwargs))

        outer_split = self.split
        split = not self._sealed and id(layer) not in self._plan.whole
        if split and not outer_split:  # with no rows in its input there is nothing to split
            split = any(self._with_rows(key_in, keras.tree.flatten((args, kwargs)), split=False))
        if split != outer_split:
            args, kwargs = self._move(key_in, (args, kwargs), to_split=split)
        self.stack.append(layer)  # left there by an exception, to name the layer that raised
        with self._mode(split, self._sealed):
            outputs = proceed(layer, *args, **kwargs)
        if split != outer_split:
            outputs = self._move(key_out, outputs, to_split=outer_split)
        self._record(key_out, layer, outputs)
        self.stack.pop()
        return outputs

    def _is_part_of_its_caller(self, layer: keras.Layer) -> bool:
        """True for a layer made on the spot, in a loop or a branch, or in an RNN."""
        in_rnn = bool(self.stack) and isinstance(self.stack[-1], keras.layers.RNN)
        return id(layer) not in self._members or not self.rows.reachable() or in_rnn

    def _record(self, key: CallKey, layer: keras.Layer, tree: Tree) -> None:
        maker = self.stack[-1] if self.stack else None
        self.crossings.append(Crossing(key, layer, maker, keras.tree.flatten(tree), self.split))

    def _with_rows(self, key: CallKey, leaves: list[Any], split: bool) -> list[bool]:
        layout = self.rows.layout
        found = [entries_per_row(leaf, layout.width if split else layout.rows) for leaf in leaves]
        surveyed = self._plan.row_entries.get(key, ())
        if len(surveyed) != len(found):
            return [entries == 1 for entries in found]
        return [now > 0 and before > 0 for now, before in zip(found, surveyed, strict=True)]

    def _move(self, key: CallKey, tree: Tree, to_split: bool) -> Tree:
        move = self.rows.shard if to_split else self.rows.whole
        leaves = keras.tree.flatten(tree)
        with_rows = self._with_rows(key, leaves, split=not to_split)
        moved = [move(x) if rows else x for x, rows in zip(leaves, with_rows, strict=True)]
        return keras.tree.pack_sequence_as(tree, moved)

    def gather_outputs(self, outputs: Tree) -> Tree:
        return self._move(self._outputs_key, outputs, to_split=False)

    def outputs_are_rows(self, outputs: Tree) -> bool:
        leaves, width = keras.tree.flatten(outputs), self.rows.layout.width
        return all(self._with_rows(self._outputs_key, leaves, split=True)) and all(
            entries_per_row(leaf, width) == 1 for leaf in leaves
        )

    def moments(self, proceed: Callable, layer: keras.Layer, inputs: Tensor, mask: Tensor) -> Any:
        if not self.split or not entries_per_row(inputs, self.rows.layout.width):
            return proceed(layer, inputs, mask)
        if self._local_batch_norm and not layer.synchronized:
            self.local_state.update(map(id, layer.non_trainable_weights))
            return local_moments(self.rows, inputs, mask, reduction_axes(layer))
        return global_moments(self.rows, inputs, mask, reduction_axes(layer))

    def regularize_activity(self, regularizer: Callable, output: Tensor) -> Tensor:
        self._activity_loss_is_next = True
        layout = self.rows.layout
        if not self.split or not entries_per_row(output, layout.width):
            return regularizer(output)
        if type(regularizer) in _ROW_SUM_REGULARIZERS:
            penalty = self.rows.collectives.sum(regularizer(self.rows.without_padding(output)))
        else:
            penalty = regularizer(self.rows.whole(output))
        # Keras goes on to divide by the rows that it sees.
        return penalty * ops.cast(layout.width / layout.rows, penalty.dtype)

    def add_loss(self, proceed: Callable, layer: keras.Layer, loss: Any) -> None:
        if not self._activity_loss_is_next and self.stack:
            if self.split:
                raise SplitError(
                    f"Layer {layer.name!r} adds a loss for some batches only, so kmgpu did not "
                    "give it the whole batch. Call add_loss for every batch, or use devices=1."
                )
            self.loss_makers.append(self.stack[-1])
        self._activity_loss_is_next = False
        self.losses.append((layer, loss))
        proceed(layer, loss)

    def call_loss(self, proceed: Callable, compiled: Any, loss: Any, *args: Any) -> Tensor:
        return proceed(compiled, self.shard_loss.of(loss) if self.split else loss, *args)

    def draw(self, proceed: Callable, *args: Any, **kwargs: Any) -> Tensor:
        draw, layout = Draw(proceed, args, kwargs), self.rows.layout
        owner = id(self.stack[-1]) if self.stack else 0
        key = (owner, self._draws[owner])
        self._draws[owner] += 1
        rows = layout.width if self.split else layout.rows
        shared = key in self._plan.shared_draws or not draw.may_span(rows)
        if shared:
            self.shared_draws.add(key)
        self._drawing_shared = shared
        drawn = proceed(*args, **kwargs)
        self._drawing_shared = False
        # Other draws need no stand-in: they must give the one-device numbers.
        if self._fixed_randomness and draw.is_random and not shared:
            return draw.stand_in(drawn, quantile_of_each_row(drawn, self.rows, self.split))
        return drawn

    def next_seed(self, proceed: Callable, generator: Any, *args: Any, **kwargs: Any) -> Tensor:
        seed = proceed(generator, *args, **kwargs)
        if self.split and not self._drawing_shared:
            return seed_for_replica(seed, self.rows.collectives)
        return seed

    def global_generator(self, proceed: Callable) -> keras.random.SeedGenerator:
        return self._global_generator or proceed()  # Keras has one for each thread

    def rematerialize(self, proceed: Callable, function: Callable) -> Callable:
        # TensorFlow's recomputation passes gradients to variables only, and replicas read tensors.
        return function if keras.backend.backend() == "tensorflow" else proceed(function)
