import os

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# The tests are written for CPU devices, whatever the machine has.
os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Logical devices must exist before the first test makes a tensor."""
    if any(item.get_closest_marker("keras") for item in items):
        import kmgpu

        kmgpu.init(cpu_devices=4)
