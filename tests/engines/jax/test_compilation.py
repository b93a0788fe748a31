"""The GPU's compiler options and cache, as far as a CPU can show them."""

import itertools
import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

from tests.training.support import jax_only

pytestmark = [pytest.mark.keras, jax_only, pytest.mark.slow]


def test_xla_knows_the_options_and_unknown_ones_are_dropped(monkeypatch, recwarn):
    import jax

    from kmgpu.engines.jax import compilation

    lowered = jax.jit(lambda x: x + 1).lower(1.0)
    for convolves, has_collectives in itertools.product([False, True], repeat=2):
        with compilation.compiling_loops(convolves, has_collectives):
            assert compilation.compile_step(lowered, cuda_graphs=True)(1.0) == 2
    assert not recwarn

    monkeypatch.setattr(compilation, "_CUDA_GRAPHS", {"xla_gpu_no_such_option": 1})
    with pytest.warns(UserWarning, match="without CUDA graphs"), compilation.compiling_loops(True):
        assert compilation.compile_step(lowered, cuda_graphs=True)(1.0) == 2


def test_a_loop_that_xla_fails_on_is_compiled_plainly_unless_memory_ran_out():
    import jax

    from kmgpu.engines.jax import compilation

    def compiled(error):
        lowered = mock.Mock(**{"compile.side_effect": [jax.errors.JaxRuntimeError(error), "plain"]})
        with compilation.compiling_loops(convolves=False):
            return compilation.compile_step(lowered, cuda_graphs=True)

    with pytest.warns(UserWarning, match="without CUDA graphs: INTERNAL: RET_CHECK failure$"):
        assert compiled("INTERNAL: RET_CHECK failure\n*** Begin stack trace ***") == "plain"
    with pytest.raises(jax.errors.JaxRuntimeError):
        compiled("RESOURCE_EXHAUSTED: Out of memory")


def test_products_go_to_cublas_except_in_a_cnn_or_where_the_user_has_chosen(monkeypatch):
    import jax

    from kmgpu.engines.jax.compilation import product_options

    dense, patches, convolution = map(np.zeros, [(4, 4), (2, 2, 3, 4), (3, 3, 4, 4)])
    options = product_options([dense, patches, patches])  # the second is the optimizer's
    assert options["xla_gpu_enable_triton_gemm"] is False
    assert jax.jit(lambda x: x + 1, compiler_options=options)(1.0) == 2
    assert not product_options([dense, patches, convolution])
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_triton_gemm=true")
    assert not product_options([dense])


def test_a_users_flag_for_products_leaves_the_cuda_graphs(monkeypatch):
    from kmgpu.engines.jax import compilation

    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_triton_gemm=true")
    with compilation.compiling_loops(convolves=False):
        compilation.compile_step(lowered := mock.Mock(), cuda_graphs=True)
    lowered.compile.assert_called_once_with(compilation._CUDA_GRAPHS)


@pytest.mark.parametrize("across_machines", [False, True])
def test_collectives_keep_their_order_and_are_captured_only_on_one_machine(across_machines):
    from kmgpu.engines.jax import compilation

    with compilation.compiling_loops(True, has_collectives=True, across_machines=across_machines):
        compilation.compile_step(lowered := mock.Mock(), cuda_graphs=True)
    (options,) = lowered.compile.call_args.args
    assert ("COLLECTIVES" in options["xla_gpu_enable_command_buffer"]) != across_machines
    assert "CONCURRENT" not in options.values()


def test_a_single_step_is_not_captured_with_its_convolutions():
    """It may come from the cache, and be the first to use cuDNN."""
    from kmgpu.engines.jax import compilation

    compilation.compile_step(lowered := mock.Mock(), cuda_graphs=True)
    lowered.compile.assert_called_once_with()


def test_a_second_run_finds_its_step_in_the_cache_unless_that_is_off(tmp_path):
    script = """
import jax, numpy
jax.numpy.zeros(3)  # a model has been built by the time a Trainer turns the cache on
from kmgpu.engines.jax.compilation import use_compilation_cache
use_compilation_cache()
jax.monitoring.register_event_listener(lambda event, **_: print(event))
jax.jit(lambda x: x @ x)(numpy.ones(3))
"""

    def hits(**variables):
        quick = {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0", "XDG_CACHE_HOME": str(tmp_path)}
        environment = {**os.environ, **quick, **variables}
        printed = subprocess.check_output([sys.executable, "-c", script], env=environment)
        return printed.count(b"cache_hits")

    assert [hits(), hits(), hits(JAX_ENABLE_COMPILATION_CACHE="false")] == [0, 1, 0]
    assert list((tmp_path / "kmgpu" / "xla").glob("jit_*"))
