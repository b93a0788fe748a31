import math

import pytest

from kmgpu.workloads import MODELS, Workload

pytestmark = pytest.mark.keras


@pytest.fixture(autouse=True)
def forget_undrawn_weights():
    """Otherwise Keras would draw them during some later test."""
    import keras

    yield
    keras.utils.clear_session(free_memory=False)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("cifar_cnn", 1_250_858),
        # tf_cnn_benchmarks has 853,083, with an eleventh class.
        ("resnet56", 853_018),
        ("resnet50", 25_583_592),
        ("inception_v3", 23_817_352),
        ("transformer", 5_292_042),
    ],
)
def test_models_have_their_known_size_and_the_asked_precision(name, parameters):
    import keras

    workload = Workload(model=name, dataset=MODELS[name].datasets[0], precision="mixed_bfloat16")
    # Shapes are enough here, and drawing the weights would take most of the time.
    with keras.StatelessScope(initialize_variables=False):
        model = workload.build_model()
    assert sum(math.prod(weight.shape) for weight in model.trainable_weights) == parameters
    assert model.input_shape[1:] == workload.arrays(1)[0].shape[1:]
    assert model.output_shape == (None, workload.classes)
    assert model.layers[-1].compute_dtype == "bfloat16"
    assert keras.config.dtype_policy().name == "float32"
