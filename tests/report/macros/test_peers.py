import re

import pytest

from kmgpu.results import ResultsError
from tests.results.made_up import made_up_row, save


def test_a_peer_counts_at_its_fastest(results, call):
    rates = [
        (990, "kmgpu", ""),
        (495, "kmgpu", "batch_callback=true"),
        (330, "keras_fit", ""),
        (200, "keras_fit_tuned", ""),
        (900, "keras_fit_tuned", "steps_per_execution=2"),
        (1000, "keras_no_feeding", ""),
        (1100, "pytorch_tuned", ""),
    ]
    rows = [made_up_row(n, suite="peers", implementation=i, settings=s) for n, i, s in rates]
    save(results, rows)
    shares = cells_of(call.pipelines_table("h100"))
    assert shares == ["33%", "90%", "99%", "1,000"]
    assert call.rate_ratio("h100", "peers", "implementation", "keras_fit", "kmgpu") == "0.33"
    with pytest.raises(ResultsError, match=r"peers\.csv: no run has both"):
        call.rate_ratio("h100", "peers", "implementation", "pytorch_eager", "kmgpu")


def cells_of(table):
    return re.findall(r"<td[^>]*>(.*?)</td>", table)


def test_the_best_pytorch_is_the_fastest_variant_of_the_same_run(results, call):
    def row(rate, implementation, settings="", **more):
        return made_up_row(
            rate, suite="peers", implementation=implementation, settings=settings, **more
        )

    rows = [
        row(900, "kmgpu", mfu=0.3, peak_memory_bytes=2 * 10**9),
        row(800, "pytorch_tuned"),
        row(1000, "pytorch_tuned", "source=library", mfu=0.333, peak_memory_bytes=10**9),
        row(5000, "pytorch_tuned", "mode=max-autotune", run_id="run-b"),
        row(450, "keras_fit_grain"),
        row(600, "keras_fit_uint8"),
    ]
    save(results, rows)
    rates = ["900<small>2.00 GB</small>", "1,000<small>1.00 GB</small>"]
    assert cells_of(call.best_pytorch_table("h100")) == ["0.90", *rates]
    assert [key for key, it in call.pytorch_outcomes("h100").items() if it] == ["slower"]
    assert {"30.0%", "2.00"} <= set(cells_of(call.rates_table("h100", "peers")))


@pytest.mark.parametrize(
    ("rate", "outcome"), [(990, "slower"), (998, "level"), (1004, "level"), (1010, "faster")]
)
def test_a_ratio_that_is_shown_as_one_names_no_winner(results, call, rate, outcome):
    def row(rate, name):
        no_spread = {"samples_per_sec_min": rate, "samples_per_sec_max": rate}
        return made_up_row(rate, suite="peers", implementation=name, **no_spread)

    save(results, [row(rate, "kmgpu"), row(1000, "pytorch_tuned")])
    assert [key for key, it in call.pytorch_outcomes("h100").items() if it] == [outcome]


def test_max_autotune_is_compared_with_the_best_default_and_its_gaps_are_named(results, call):
    variants = [
        (800, "resnet50", ""),
        (1000, "resnet50", "source=library"),
        (1100, "resnet50", "mode=max-autotune"),
        (900, "resnet50", "mode=max-autotune source=library"),
        (500, "resnet56", ""),
        (500, "transformer", ""),
    ]
    rows = [
        made_up_row(rate, suite="peers", implementation="pytorch_tuned", model=m, settings=s)
        for rate, m, s in variants
    ]
    save(results, rows)
    missing = "ResNet-56 and the small transformer"
    assert call.max_autotune("h100") == {"gain": "1.10", "missing": missing}


def test_callbacks_are_compared_with_none(results, call):
    rates = {"": 1000, "batch_callback=true": 600, "epoch_callback=true": 970}
    save(results, [made_up_row(n, suite="callbacks", settings=s) for s, n in rates.items()])
    assert cells_of(call.callbacks_table("h100")) == ["1,000", "60.0%", "97.0%"]
