"""The faster forms of attention and of a large vocabulary give the stock values and gradients."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from kmgpu.correctness.parts import compiled
from tests.training.support import PARTITIONED_BY_KMGPU, assert_exact, gather_warnings, jax_only

pytestmark = [pytest.mark.keras, jax_only, pytest.mark.slow]

LENGTH = 7
CAUSAL = np.tri(LENGTH, dtype=bool)
PADDING = np.arange(LENGTH) < np.array([LENGTH, 3])[:, None, None]


@pytest.fixture(autouse=True)
def small_shapes_and_no_cudnn(monkeypatch):
    monkeypatch.setattr("kmgpu.engines.jax.kernels.attention.IMPLEMENTATION", "xla")
    monkeypatch.setattr("kmgpu.engines.jax.kernels.attention.FEWEST_SCORES", 1)


@pytest.fixture
def overwriting(monkeypatch):
    """Has the gradient of even a few logits written over them. Lists the rows of each kernel."""
    from kmgpu.engines.jax.kernels import cross_entropy, logits_gradient, pallas_call

    rows, kernel = [], logits_gradient.over_logits

    def noting(logits, *arrays, **options):
        rows.append(len(logits))
        return kernel(logits, *arrays, **options)

    monkeypatch.setattr(logits_gradient, "over_logits", noting)
    monkeypatch.setattr(cross_entropy, "FEWEST_OVERWRITTEN_LOGITS", 1)
    monkeypatch.setattr(pallas_call, "INTERPRET", True)
    return rows


def both_ways(function, *inputs, differ=True):
    """The result and the gradients, stock and substituted."""
    import jax

    from kmgpu.engines.jax.kernels.substitution import with_gpu_kernels

    def results(*inputs):
        y, pull_back = jax.vjp(function, *inputs)
        return y, *pull_back(np.random.default_rng(0).normal(size=y.shape).astype(y.dtype))

    ways = [jax.jit(way).lower(*inputs) for way in (results, with_gpu_kernels(results, True))]
    stock, ours = (way.as_text().partition("\n")[2] for way in ways)  # the first line has the name
    assert (ours != stock) == differ
    return zip(*(way.compile()(*inputs) for way in ways), strict=True)


@pytest.mark.parametrize(
    ("mask", "is_causal", "forms"),
    [
        (None, False, [False]),
        (None, True, [True]),
        (CAUSAL[None], False, [True]),
        (PADDING, False, [False]),
        (PADDING, True, [True]),
        (PADDING & CAUSAL, False, [True]),
        (PADDING[:, :, ::-1] & CAUSAL, False, []),  # padding at the start
        (PADDING & PADDING.transpose(0, 2, 1), False, []),  # padded queries see nothing
        (PADDING & np.array([True, False])[:, None, None], False, []),  # an empty sample
        (CAUSAL[None] & ~np.tri(LENGTH, k=-3, dtype=bool), False, []),  # a sliding window
    ],
)
def test_attention_takes_flags_only_where_they_equal_the_mask(mask, is_causal, forms, monkeypatch):
    import jax

    from kmgpu.engines.jax.kernels import attention

    ran, fused = [], attention._fused

    def noting(shard, scale, causal, *inputs):
        jax.debug.callback(lambda: ran.append(causal))
        return fused(shard, scale, causal, *inputs)

    def attend(*inputs):
        given = None if mask is None else ops.array(mask[:, None])
        return ops.dot_product_attention(*inputs, mask=given, scale=0.4, is_causal=is_causal)

    monkeypatch.setattr(attention, "_fused", noting)
    normal = np.random.default_rng(1).standard_normal
    inputs = [normal((2, LENGTH, heads, 8)).astype(jax.numpy.bfloat16) for heads in (4, 2, 2)]
    for stock, ours in both_ways(attend, *inputs):
        np.testing.assert_allclose(np.float32(ours), np.float32(stock), atol=0.02, rtol=0.02)
    jax.effects_barrier()
    assert ran == forms * (1 if mask is None else 2)  # the backward pass chooses the form again


@pytest.mark.parametrize(("value_heads", "heads_seen"), [(2, 2), (3, 6)])
def test_attention_takes_keys_and_values_before_their_heads_are_repeated(
    value_heads, heads_seen, monkeypatch
):
    import jax

    from kmgpu.engines.jax.kernels import attention

    seen, fused = set(), attention._fused
    monkeypatch.setattr(attention, "_fused", lambda *it: seen.add(it[-1].shape[2]) or fused(*it))

    def attend(query, *inputs):
        key, value = (ops.repeat(x, 6 // x.shape[2], axis=2) for x in inputs)
        return ops.dot_product_attention(query, key, value, mask=ops.array(CAUSAL[None, None]))

    normal = np.random.default_rng(1).standard_normal
    inputs = [normal((2, LENGTH, n, 8)).astype(jax.numpy.bfloat16) for n in (6, 2, value_heads)]
    for stock, ours in both_ways(attend, *inputs):
        np.testing.assert_allclose(np.float32(ours), np.float32(stock), atol=0.04, rtol=0.02)
    assert seen == {heads_seen}


@pytest.mark.parametrize(
    ("images", "window", "options", "is_product"),
    [
        ((2, 8, 12, 3), (4, 4), {"strides": 4}, True),
        ((2, 8, 12, 3), (2, 6), {"strides": (2, 6), "padding": "same"}, True),
        ((2, 3, 8, 12), (4, 2), {"strides": (4, 2), "data_format": "channels_first"}, True),
        ((2, 9, 12, 3), (4, 4), {"strides": 4, "padding": "same"}, False),
        ((2, 8, 12, 3), (4, 4), {"strides": 2}, False),
        ((2, 8, 12, 6), (4, 4), {"strides": 4}, False),  # two groups
    ],
)
def test_cutting_an_image_into_patches_is_a_product(images, window, options, is_product):
    integers = np.random.default_rng(5).integers
    inputs = [integers(-2, 3, shape).astype("float16") for shape in [images, (*window, 3, 4)]]

    def convolve(x, kernel):
        return ops.conv(x, kernel, **options)

    for stock, ours in both_ways(convolve, *inputs, differ=is_product):
        np.testing.assert_allclose(ours, stock, rtol=2e-3, atol=1e-2)


def test_a_padded_vocabulary_changes_neither_logits_nor_gradients():
    integers = np.random.default_rng(2).integers  # whose sums float16 holds exactly
    inputs = [integers(-2, 3, shape).astype("float16") for shape in [(2, 3, 4), (4, 2051)]]
    for stock, ours in both_ways(ops.matmul, *inputs):
        np.testing.assert_allclose(ours, stock, rtol=2e-3, atol=1e-2)


def test_cross_entropy_with_large_logits_and_labels_that_are_no_class():
    logits = 30 * np.random.default_rng(3).standard_normal((2, 3, 2051), "float32")
    labels = np.array([[0, 2050, 7], [-1, 2051, -100]])

    def loss(logits):
        return keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True)

    for stock, ours in both_ways(loss, logits):
        np.testing.assert_allclose(ours, stock, rtol=1e-5, atol=1e-5)


def test_cross_entropy_with_classes_that_are_ruled_out():
    import jax

    from kmgpu.engines.jax.kernels.cross_entropy import Logits

    logits = np.full((2, 2051), -np.inf, "float32")
    logits[:, [5, 2000]] = np.log([[1, 3], [4, 4]])

    def losses(logits):
        return Logits().sparse_categorical_crossentropy(None, np.array([5, 2000]), logits, True)

    values, pull_back = jax.vjp(losses, jax.numpy.asarray(logits))
    expected = np.zeros_like(logits)
    expected[:, [5, 2000]] = [[-0.75, 0.75], [0.5, -0.5]]
    np.testing.assert_allclose(values, np.log([4, 2]), rtol=1e-6)
    np.testing.assert_allclose(pull_back(np.ones(2, "float32"))[0], expected, atol=1e-6)


def product_inputs(scale, classes=2051):
    """Float16 holds their products exactly. Every logit is below the padding's 0."""
    integers = np.random.default_rng(6).integers
    x, kernel = integers(1, 3, (2, 3, 4)), integers(-2, 0, (4, classes))
    return np.float16(scale * x), np.float16(kernel)


def loss_of_product(labels, change=lambda logits: logits, **options):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, reduction=None, **options)
    return lambda x, kernel: loss(labels, change(ops.matmul(x, kernel)))


LABELS = np.array([[0, 2050, 7], [-1, 2051, -100]])


@pytest.mark.parametrize("scale", [1, 64], ids=["usual losses", "huge losses"])
@pytest.mark.parametrize("classes", [2051, 2112], ids=["padded", "aligned"])
def test_cross_entropy_reads_a_product_as_it_is_stored(scale, classes):
    import jax

    from kmgpu.engines.jax.kernels.substitution import with_gpu_kernels

    loss, inputs = loss_of_product(LABELS), product_inputs(scale, classes)
    assert "f32[6,2112] = exp" in str(jax.make_jaxpr(with_gpu_kernels(loss))(*inputs))
    losses, *gradients = both_ways(loss, *inputs)
    assert (losses[0].max() > 100) == (scale > 1)
    np.testing.assert_allclose(losses[1], losses[0], rtol=1e-5)
    for stock, ours in gradients:
        np.testing.assert_allclose(ours, stock, rtol=4e-3, atol=2e-3 * scale)


@pytest.mark.parametrize(("classes", "scale"), [(2051, 1), (8192, 64), (9400, 1)])
def test_the_gradient_that_overwrites_the_logits_is_the_stock_one(classes, scale, overwriting):
    labels = np.array([[0, classes - 1, classes // 2], [-1, classes, -100]])
    for stock, ours in both_ways(loss_of_product(labels), *product_inputs(scale, classes)):
        np.testing.assert_allclose(ours, stock, rtol=4e-3, atol=2e-3 * scale)
    assert set(overwriting) == {6}


def test_logits_that_are_read_after_the_backward_pass_are_intact(overwriting):
    import jax

    from kmgpu.engines.jax.kernels.substitution import with_gpu_kernels

    def loss_and_logits(x, kernel):
        logits = ops.matmul(x, kernel)
        return keras.losses.SparseCategoricalCrossentropy(True)(LABELS, logits), logits

    x, kernel = product_inputs(1, 2112)
    _, logits = jax.jit(with_gpu_kernels(jax.grad(loss_and_logits, has_aux=True), True))(x, kernel)
    np.testing.assert_array_equal(logits, x @ kernel)
    assert overwriting


def test_a_second_derivative_does_not_overwrite_the_logits(overwriting):
    import jax

    def slopes(x, kernel):
        return jax.grad(lambda x: loss_of_product(LABELS)(x, kernel).sum())(x)

    for stock, ours in both_ways(slopes, *product_inputs(1), differ=False):
        np.testing.assert_array_equal(ours, stock)


@pytest.mark.parametrize(
    "loss",
    [
        loss_of_product(LABELS, lambda logits: logits / 2),
        loss_of_product(LABELS, lambda logits: ops.convert_to_tensor(logits, "bfloat16")),
        loss_of_product(LABELS, ignore_class=7),
    ],
    ids=["scaled", "rounded", "ignored class"],
)
def test_cross_entropy_reads_logits_that_have_changed_since_the_product(loss):
    x, kernel = product_inputs(1)
    (stock, ours), *_ = both_ways(loss, x + np.float16(1 / 64), kernel)
    np.testing.assert_allclose(ours, stock, rtol=1e-5)


def test_the_softmax_of_huge_logits_that_bfloat16_rounds_still_sums_to_one():
    import jax

    from kmgpu.engines.jax.kernels.substitution import with_gpu_kernels

    normal = np.random.default_rng(7).standard_normal
    x, kernel = 300 * normal((2, 3, 4)), normal((4, 2051))
    kernel[0] = 1  # so that the first input's gradient is the sum of the logits' gradients
    gradient = jax.grad(lambda *inputs: loss_of_product(LABELS)(*inputs).sum())
    found = jax.jit(with_gpu_kernels(gradient))(
        *(a.astype(jax.numpy.bfloat16) for a in (x, kernel))
    )
    np.testing.assert_allclose(np.float32(found[..., 0]), 0, atol=0.01)


@pytest.mark.parametrize("scale", [1, 64])
def test_cross_entropy_of_a_product_has_a_second_derivative(scale):
    import jax

    def slopes(x, kernel):
        return jax.grad(lambda x: loss_of_product(LABELS)(x, kernel).sum())(x)

    for stock, ours in both_ways(slopes, *product_inputs(scale)):
        assert np.isfinite(ours).all()
        np.testing.assert_allclose(ours, stock, rtol=1e-2, atol=1e-2 * scale)


@pytest.mark.parametrize("approximate", [False, True])
def test_gelu_keeps_its_values(approximate):
    x = np.linspace(-9, 9, 2 * 3 * 50, dtype="float16").reshape(2, 3, 50)
    for stock, ours in both_ways(lambda x: ops.gelu(x, approximate), x):
        np.testing.assert_allclose(ours, stock, rtol=4e-3, atol=1e-2)


@pytest.mark.parametrize(
    ("length", "masked", "forms"), [(1, False, 0), (7, False, 1), (7, True, 3), (8, True, 4)]
)
def test_cudnn_runs_forward_once_and_unpadded_for_each_form(length, masked, forms, monkeypatch):
    import jax
    from jax._src.cudnn import fused_attention_stablehlo as cudnn
    from jax.interpreters.partial_eval import dce_jaxpr

    from kmgpu.engines.jax.kernels.substitution import with_gpu_kernels

    monkeypatch.setattr("kmgpu.engines.jax.kernels.attention.IMPLEMENTATION", "cudnn")
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91900)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda _: True)
    monkeypatch.setattr(cudnn, "is_cuda_compute_capability_equal", lambda _: False)

    def calls_in(jaxpr):
        for equation in jaxpr.eqns:
            if equation.primitive.name.startswith("dot_product_attention"):
                yield equation.primitive.name.split("_")[3], equation.invars[0].aval.shape
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from calls_in(inner)

    def total(x, mask):
        return ops.dot_product_attention(x, x, x, mask=mask if masked else None).sum()

    x, check = jax.numpy.ones((2, length, 3, 8), "bfloat16"), cudnn.check_is_flash_attention
    step = with_gpu_kernels(jax.value_and_grad(total))
    traced = jax.make_jaxpr(step)(x, np.ones((2, 1, length, length), bool))
    calls = list(calls_in(dce_jaxpr(traced.jaxpr, True)[0]))
    assert calls == [("fwd", x.shape)] * forms + [("bwd", x.shape)] * forms
    assert cudnn.check_is_flash_attention is check


@pytest.mark.parametrize(
    ("options", "has_bias"),
    [
        ({}, True),
        ({}, False),
        (PARTITIONED_BY_KMGPU, True),
        (PARTITIONED_BY_KMGPU, False),
        ({"shard": "weights"}, False),
    ],
)
@pytest.mark.parametrize("on_hopper", [False, True])
def test_a_language_model_stays_sharded_and_exact(
    options, has_bias, on_hopper, overwriting, monkeypatch
):
    monkeypatch.setattr("kmgpu.engines.jax.looping.on_gpus", lambda _: True)
    monkeypatch.setattr("kmgpu.engines.jax.looping.on_hopper", lambda _: on_hopper)

    def build():
        half = {"dtype": "mixed_bfloat16"}
        tokens = keras.Input((LENGTH,), dtype="int32")
        x = layers.Embedding(9, 8, **half)(tokens)
        mask = ops.logical_and(ops.expand_dims(tokens > 0, 1), CAUSAL)
        x = layers.MultiHeadAttention(2, 8, **half)(x, x, attention_mask=mask)
        model = keras.Model(tokens, layers.Dense(2051, use_bias=has_bias, **half)(x))
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        return compiled(model, loss, optimizer=keras.optimizers.SGD(2.0))

    integers = np.random.default_rng(4).integers
    tokens = integers(1, 9, (8, LENGTH)) * (np.arange(LENGTH) < integers(1, 8, (8, 1)))
    data = {"x": tokens, "y": 2042 + tokens}
    with gather_warnings() as said:
        assert_exact(build, data, devices=2, tolerance=2e-2, trainer_options=options)
    assert not said
    assert bool(overwriting) == (on_hopper and not has_bias)


class ForwardGradient(keras.Model):
    """Descends along one direction, by the slope that `jax.jvp` finds."""

    def train_step(self, state, data):
        import jax

        (weights, others, optimizer, metrics), (x, y) = state, data

        def loss(weights):
            return self.loss(y, self.stateless_call(weights, others, x, training=True)[0])

        direction = [ops.cos(9 * weight) for weight in weights]
        value, slope = jax.jvp(loss, (weights,), (direction,))
        steps = [slope * part for part in direction]
        weights, optimizer = self.optimizer.stateless_apply(optimizer, steps, weights)
        return {"loss": value}, (weights, others, optimizer, metrics)


@pytest.mark.parametrize(("devices", "options"), [(1, {}), (2, {}), (2, PARTITIONED_BY_KMGPU)])
@pytest.mark.parametrize("form", ["attention", "attention with dropout", "cross-entropy"])
def test_a_forward_mode_derivative_takes_the_stock_layers(
    form, devices, options, overwriting, monkeypatch
):
    for name in "on_gpus", "on_hopper":
        monkeypatch.setattr(f"kmgpu.engines.jax.looping.{name}", lambda _: True)
    monkeypatch.setattr("kmgpu.engines.jax.kernels.attention_dropout.FEWEST_SCORES", 1)

    def build():
        half = {"dtype": "mixed_bfloat16"}
        tokens = keras.Input((LENGTH,), dtype="int32")
        x = layers.Embedding(9, 8, **half)(tokens)
        if form != "cross-entropy":
            attention = layers.MultiHeadAttention(2, 16, dropout=("dropout" in form) / 4, **half)
            x = attention(x, x, use_causal_mask=True)
        logits = layers.Dense(2051 if form == "cross-entropy" else 9, use_bias=False, **half)(x)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        optimizer = keras.optimizers.SGD(5.0 if form == "cross-entropy" else 0.1)
        return compiled(ForwardGradient(tokens, logits), loss, optimizer=optimizer)

    tokens = np.random.default_rng(4).integers(1, 9, (8, LENGTH))
    data = {"x": tokens, "y": tokens}
    with gather_warnings() as said:
        assert_exact(build, data, devices=devices, tolerance=5e-2, trainer_options=options)
    assert not said
