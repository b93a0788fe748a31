import gc
import os
import signal

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# The tests are written for CPU devices, whatever the machine has.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
# The tests spend their time compiling and tracing tiny models, not running them.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
gc.set_threshold(50_000, 20, 100)
# A shell's background job starts with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Logical devices must exist before the first test makes a tensor."""
    if any(item.get_closest_marker("keras") for item in items):
        import kmgpu

        kmgpu.init(cpu_devices=4)
        gc.freeze()
