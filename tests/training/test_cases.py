"""Every case of the correctness catalogue gives the one-device value."""

import pytest

from kmgpu.correctness.cases import CASES
from tests.training.support import BACKEND, assert_case_is_exact

pytestmark = pytest.mark.keras


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(case):
    if BACKEND not in case.backends:
        pytest.skip("one device cannot run it on this back end")
    # Three devices make the shards of 8 uneven too; four leave two empty for a batch of 2.
    assert_case_is_exact(case, devices=4 if "empty" in case.name else 3)
