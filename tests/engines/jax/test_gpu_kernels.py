"""The forms that replace stock layers on GPUs give the stock layers' values and gradients."""

import sys

import keras
import numpy as np
import pytest
from keras import layers

import kmgpu
from kmgpu.correctness.parts import compiled
from tests.training.support import (
    PARTITIONED_BY_KMGPU,
    assert_close,
    assert_exact,
    compiled_training_step,
    first_batch,
    gather_warnings,
    jax_only,
)

pytestmark = [pytest.mark.keras, jax_only, pytest.mark.slow]


def both_ways(layer, x):
    """(output, new state, input gradient, forward derivative), stock and substituted."""
    import jax

    from kmgpu.engines.jax.kernels.substitution import with_gpu_kernels

    if not layer.built:
        layer.build(x.shape)
    model = keras.Sequential([layer])  # a layer's own `stateless_call` is never substituted
    model.build(x.shape)

    def call(x):
        y, state = model.stateless_call(
            model.trainable_variables, model.non_trainable_variables, x, training=True
        )
        return y.astype("float32"), state

    def results(x):
        y, pull_back, state = jax.vjp(call, x, has_aux=True)
        weights = np.random.default_rng(0).normal(size=y.shape).astype("float32")
        return y, state, pull_back(weights), jax.jvp(call, (x,), (x * x,))[1][0]

    ways = [jax.jit(way).lower(x) for way in (results, with_gpu_kernels(results))]
    assert len({way.as_text().partition("\n")[2] for way in ways}) == 2  # after the program's name
    return [jax.tree.leaves(way.compile()(x)) for way in ways]


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: layers.MaxPooling2D(), (2, 7, 6, 3)),
        (lambda: layers.MaxPooling2D(3, 2), (2, 8, 9, 3)),
        (lambda: layers.MaxPooling2D((3, 2), (1, 3), "same", "channels_first"), (2, 3, 5, 8)),
        (lambda: layers.MaxPooling1D(5, 2, "same"), (2, 10, 3)),
        (lambda: layers.MaxPooling3D(2), (1, 4, 5, 2, 2)),
    ],
)
def test_max_pooling_breaks_ties_as_stock_does(make, shape):
    few_values = np.random.default_rng(1).integers(-3, 1, shape).astype("float32")
    for stock, ours in zip(*both_ways(make(), few_values), strict=True):
        np.testing.assert_allclose(ours, stock, atol=1e-6)


def test_max_pooling_passes_a_nan_on():
    x = np.array([[[1], [np.nan], [np.nan], [2], [3], [4]]], "float32")
    _, (pooled, *_) = both_ways(layers.MaxPooling1D(), x)
    np.testing.assert_array_equal(pooled.ravel(), [np.nan, np.nan, 4])


@pytest.mark.parametrize("own_layer", [False, True])
def test_a_convolutions_relu_keeps_its_gradient_at_zero_and_at_nan(own_layer):
    convolution = layers.Conv1D(
        1, 1, kernel_initializer="ones", activation=None if own_layer else "relu"
    )
    model = keras.Sequential([convolution, *[layers.ReLU()] * own_layer])
    x = np.array([-np.inf, -1, 0, 1e-30, 2, np.nan], "float32").reshape(1, -1, 1)
    for stock, ours in zip(*both_ways(model, x), strict=True):
        np.testing.assert_array_equal(ours, stock)


@pytest.mark.parametrize(
    ("shape", "filters", "padding", "data_format"),
    [
        ((2, 4, 16, 3), 32, "same", "channels_last"),
        ((2, 3, 8, 16), 16, "same", "channels_last"),
        ((2, 5, 8, 32), 32, "valid", "channels_last"),
        ((2, 4, 5, 6), 7, "valid", "channels_first"),
    ],
)
def test_a_folded_convolution_and_its_gradients_are_exact(shape, filters, padding, data_format):
    import jax

    from kmgpu.engines.jax.kernels.substitution import with_gpu_kernels

    def whole_numbers(shape):  # whose sums float16 holds exactly, in any order
        return np.random.default_rng(6).integers(-2, 3, shape).astype("float16")

    layer = layers.Conv2D(filters, 3, 1, padding, data_format, dtype="float16")
    layer.build(shape)

    def results(*operands):
        y, pull_back = jax.vjp(lambda w, x: layer.stateless_call(w, [], x)[0], *operands)
        return y, pull_back(whole_numbers(y.shape))

    operands = [whole_numbers(w.shape) for w in layer.weights], whole_numbers(shape)
    ways = [jax.jit(with_gpu_kernels(results, folds)).lower(*operands) for folds in (False, True)]
    assert ["_folded" in way.as_text() for way in ways] == [False, True]
    for stock, ours in zip(*(jax.tree.leaves(w.compile()(*operands)) for w in ways), strict=True):
        np.testing.assert_array_equal(ours, stock, strict=True)


@pytest.mark.parametrize(
    ("images", "kernel", "options", "dtype"),
    [
        ((1, 8, 8, 16), (3, 3, 16, 16), {}, "float32"),
        ((1, 8, 8, 16), (3, 3, 16, 16), {"strides": [1, 2]}, "float16"),
        ((1, 8, 8, 16), (3, 3, 16, 16), {"dilation_rate": 2}, "float16"),
        ((1, 8, 8, 16), (3, 3, 8, 16), {}, "float16"),
        ((1, 8, 7, 16), (3, 3, 16, 16), {}, "float16"),
        ((1, 2, 8, 16), (3, 3, 16, 16), {}, "float16"),
        ((1, 8, 8, 64), (3, 3, 64, 64), {}, "float16"),
        ((1, 8, 16), (3, 16, 16), {}, "float16"),
    ],
)
def test_other_convolutions_are_left_to_keras(images, kernel, options, dtype):
    import jax

    from kmgpu.engines.jax.kernels.convolution import conv

    operands = [jax.device_put(np.ones(shape, dtype)) for shape in (images, kernel)]
    assert conv(lambda *_: "stock", *operands, **options) == "stock"


def test_an_embedding_gives_the_same_rows_and_adds_their_gradients_in_float32():
    import jax

    from kmgpu.engines.jax.kernels.substitution import with_gpu_kernels

    layer, tokens = layers.Embedding(3, 2, dtype="mixed_bfloat16"), np.ones((1, 301), "int32")
    stock = layer(tokens)
    take = with_gpu_kernels(lambda table: layer.stateless_call([table], [], tokens)[0])
    rows, pull_back = jax.vjp(take, layer.embeddings.value)
    np.testing.assert_array_equal(np.asarray(rows), np.asarray(stock), strict=True)
    # bfloat16 cannot count past 256.
    np.testing.assert_array_equal(pull_back(np.ones_like(rows))[0][:, 0], [0, 301, 0])


@pytest.mark.parametrize(("axis", "mean"), [(-1, 0), (1, 1000)])
def test_batch_statistics_hold_where_the_mean_dwarfs_the_spread(axis, mean):
    x = np.random.default_rng(2).normal(mean, 1, (16, 4, 8, 3)).astype("float32")
    layer = layers.BatchNormalization(axis, momentum=0.0, dtype="mixed_float16")
    stock, ours = both_ways(layer, x)
    np.testing.assert_allclose(ours[1], stock[1], rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(ours[2], stock[2], rtol=1e-5)
    for index in (0, 3):
        np.testing.assert_allclose(ours[index], stock[index], atol=1e-2)


@pytest.mark.parametrize(
    ("make", "dtype", "tolerance"),
    [
        (lambda: layers.Dense(5), "float32", 1e-5),
        (lambda: layers.EinsumDense("abcd,cdef->abef", (3, 2, 5), bias_axes="ef"), "float32", 1e-5),
        (lambda: layers.EinsumDense("abcd,de->abce", (3, 4, 5), bias_axes="b"), "float32", 1e-5),
        (lambda: layers.EinsumDense("...d,de->...e", 5), "float32", 1e-5),
        (lambda: layers.Activation("gelu", dtype="mixed_float16"), "float16", 4e-3),
        (lambda: layers.LayerNormalization(epsilon=0.5, dtype="mixed_float16"), "float16", 4e-3),
    ],
)
def test_the_parts_of_a_transformer_keep_their_values(make, dtype, tolerance):
    x = np.random.default_rng(3).normal(0, 2, (2, 3, 4, 8)).astype(dtype)
    layer = make()
    layer.build(x.shape)
    layer.set_weights([np.random.default_rng(4).normal(size=w.shape) for w in layer.weights])
    for stock, ours in zip(*both_ways(layer, x), strict=True):
        np.testing.assert_allclose(ours, stock, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [("ab,bc->ca", [(2, 3), (3, 2)]), ("ab,ba->aa", None), ("ab,bc->ac", [(2, 1), (3, 2)])],
)
def test_other_sums_are_left_to_keras(subscripts, shapes):
    from kmgpu.engines.jax.kernels.operations import einsum

    operands = [np.ones(shape, "float32") for shape in shapes or [(2, 2)] * 2]
    assert einsum(lambda given, *_: given, subscripts, *operands) is subscripts


def test_a_sharded_step_gets_these_forms_too(monkeypatch):
    from kmgpu.engines.jax.kernels import substitution

    pooled, pool = [], substitution.max_pool
    monkeypatch.setattr("kmgpu.engines.jax.looping.on_gpus", lambda _: True)
    monkeypatch.setattr(
        substitution, "max_pool", lambda x, *a: pooled.append(len(x)) or pool(x, *a)
    )
    middle = [layers.MaxPooling1D(), layers.Dense(3), layers.Dropout(0.0), layers.Flatten()]
    model = keras.Sequential([keras.Input((4, 2)), *middle])
    x = np.random.default_rng(5).normal(size=(6, 4, 2)).astype("float32")
    predicted = kmgpu.Trainer(model, 2).predict(x, verbose=0)
    assert pooled == [6]
    np.testing.assert_allclose(predicted, model(x), atol=1e-6)


def test_these_forms_keep_samples_apart(monkeypatch):
    monkeypatch.setattr("kmgpu.engines.jax.looping.on_gpus", lambda _: True)
    monkeypatch.setattr("kmgpu.engines.jax.looping.on_hopper", lambda _: True)

    def build():
        half = {"dtype": "mixed_float16"}
        images = [layers.Conv2D(4, 3, padding="same", activation="relu", **half)]
        images += [layers.BatchNormalization(**half), layers.MaxPooling2D(**half)]
        tokens = [layers.Dense(4, "gelu", **half), layers.LayerNormalization(**half)]
        stack = [keras.Input((4, 4, 4)), *images, layers.Reshape((4, 4)), *tokens]
        return compiled(keras.Sequential(stack), auto_scale_loss=False)

    normal = np.random.default_rng(0).standard_normal
    data = {"x": normal((8, 4, 4, 4)), "y": normal((8, 4, 4))}
    with gather_warnings() as said:
        assert_exact(build, data, tolerance=5e-3, trainer_options=PARTITIONED_BY_KMGPU)
    assert not said


def test_a_sharded_step_trains_folded_convolutions_as_stock_does(monkeypatch):
    from kmgpu.engines.jax.kernels import folding

    folded, fold = [], folding._folded
    monkeypatch.setattr("kmgpu.engines.jax.looping.on_gpus", lambda _: True)
    monkeypatch.setattr("kmgpu.engines.jax.looping.on_hopper", lambda _: True)
    monkeypatch.setattr(folding, "_folded", lambda x, *a: folded.append(len(x)) or fold(x, *a))
    x, y = np.random.default_rng(7).normal(size=(2, 6, 3, 4, 4)).astype("float32")

    def trained(trainer):
        keras.utils.set_random_seed(0)
        convolution = layers.Conv2D(4, 3, padding="same", dtype="mixed_float16")
        model = keras.Sequential([keras.Input(x.shape[1:]), convolution])
        model.compile(keras.optimizers.SGD(1.0), "mse", auto_scale_loss=False)
        trainer(model).fit(x, y, verbose=0)
        return model.get_weights()[0]

    ours = trained(lambda model: kmgpu.Trainer(model, 2))
    assert 6 in folded
    np.testing.assert_allclose(ours, trained(lambda model: model), atol=2e-3)


def test_a_subclass_keeps_its_own_computation():
    from kmgpu.engines.jax.kernels.substitution import with_gpu_kernels

    class Negated(layers.MaxPooling1D):
        def call(self, x):
            return -super().call(x)

    assert with_gpu_kernels(Negated())(keras.ops.ones((1, 2, 1))) == -1


def test_batch_statistics_of_shards_are_exact_and_take_one_collective(monkeypatch):
    monkeypatch.setattr("kmgpu.engines.jax.looping.on_gpus", lambda _: True)

    def build():
        norm = layers.BatchNormalization(momentum=0.5, dtype="mixed_float16")
        stack = [keras.Input((5, 3)), layers.Dense(3), norm, layers.Dense(1)]
        return compiled(keras.Sequential(stack), auto_scale_loss=False)

    normal = np.random.default_rng(0).standard_normal
    # Each shard has another mean.
    data = {"x": normal((8, 5, 3)) + np.arange(8)[:, None, None], "y": normal((8, 5, 1))}
    _, trainer = assert_exact(build, data, devices=4, tolerance=5e-3)
    program = compiled_training_step(trainer, first_batch(data))[0].as_text()
    assert (program.count(" all-gather("), program.count(" collective-permute(")) == (1, 0)


def test_each_form_can_be_left_out_alone(monkeypatch):
    import jax

    from kmgpu.engines.jax.kernels.substitution import with_gpu_kernels
    from kmgpu.tuning import FORMS

    monkeypatch.setattr("kmgpu.engines.jax.kernels.attention.IMPLEMENTATION", "xla")
    x, tokens = jax.numpy.ones((2, 3, 8, 8), "bfloat16"), jax.numpy.ones(2, "int32")

    def calling(kind, *args, inputs=x, **options):
        layer = kind(*args, **options, dtype="mixed_bfloat16")
        layer.build(inputs.shape)

        def call():
            with keras.StatelessScope():
                return layer(inputs, training=True)

        return call

    logits = jax.numpy.ones((2, 2048))
    uses = {
        "attention": lambda: keras.ops.dot_product_attention(x, x, x),
        "projections": calling(layers.Dense, 3),
        "cross_entropy": lambda: keras.ops.sparse_categorical_crossentropy(tokens, logits, True),
        "layer_norm": calling(layers.LayerNormalization),
        "embedding": calling(layers.Embedding, 4, 2, inputs=tokens),
        "gelu": calling(layers.Activation, "gelu"),
        "folding": calling(layers.Conv2D, 8, 3, padding="same"),
        "max_pool": calling(layers.MaxPooling2D),
        "relu": calling(layers.Conv2D, 8, 1, activation="relu"),
        "batch_norm": calling(layers.BatchNormalization),
    }
    for form in FORMS:
        stock = str(jax.make_jaxpr(uses[form])())
        other, folds = FORMS[FORMS.index(form) - 1], form == "folding"
        ways = (with_gpu_kernels(uses[form], folds, without=it) for it in (form, other))
        assert [str(jax.make_jaxpr(way)()) == stock for way in ways] == [True, False], form


@pytest.mark.parametrize(("batch_size", "seen"), [(8, 4), (7, 7)])
def test_cudnns_lstm_gets_each_devices_own_samples(batch_size, seen, monkeypatch):
    from jax.experimental import rnn

    sizes = []

    def in_plain_jax(x, h, c, weights, lengths, dropout, **shapes):
        sizes.append(len(x))
        unpacked = rnn.unpack_lstm_weights(weights, **shapes)
        return rnn.lstm_ref(x, h, c, *unpacked, lengths, dropout=dropout, **shapes)

    monkeypatch.setattr("kmgpu.engines.jax.looping.on_gpus", lambda _: True)
    x, y = np.random.default_rng(8).normal(size=(2, batch_size, 3, 2)).astype("float32")

    def trained(trainer):
        keras.utils.set_random_seed(0)
        both_ways = layers.Bidirectional(layers.LSTM(4, return_sequences=True))
        masked = [layers.Masking(), layers.LSTM(2, return_sequences=True)]
        one_way = layers.LSTM(2, return_sequences=True)
        model = keras.Sequential([keras.Input((3, 2)), both_ways, one_way, *masked])
        model.compile(keras.optimizers.SGD(9.0), "mse")
        trainer(model).fit(x, y, verbose=0)
        return model.get_weights()

    def with_cudnn(model):
        keras_rnn = sys.modules["keras.src.backend.jax.rnn"]
        monkeypatch.setattr(keras_rnn, "_is_gpu_available", lambda: True)
        monkeypatch.setattr(rnn, "lstm", in_plain_jax)
        return kmgpu.Trainer(model, 2)

    expected = trained(lambda model: model)
    assert_close(trained(with_cudnn), expected, 1e-5)
    assert sizes[-2:] == [seen] * 2


def test_an_lstm_whose_mask_is_the_same_for_all_samples_is_left_to_keras(monkeypatch):
    monkeypatch.setattr("kmgpu.engines.jax.looping.on_gpus", lambda _: True)

    def build():
        x = keras.Input((3, 2))
        mask = keras.ops.array([[True, True, False]])
        return compiled(keras.Model(x, layers.LSTM(2)(x, mask=mask)))

    x, y = np.random.default_rng(9).normal(size=(2, 8, 3, 2)).astype("float32")
    assert_exact(build, {"x": x, "y": y[:, 0]}, devices=2)
