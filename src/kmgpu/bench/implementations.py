"""The ways of training a workload that can be compared, by the name that rows carry."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field

from kmgpu.tuning import Tuning

KERAS_BACKENDS = ("tensorflow", "jax")
TORCH = "torch"
TECHNIQUES = asdict(Tuning())


@dataclass(frozen=True, kw_only=True)
class Implementation:
    """`runner` is `module:function` under `runners`; `settings` holds each setting's default."""

    runner: str
    settings: Mapping[str, int | bool] = field(default_factory=dict)
    # None for those that run on the Keras back end.
    framework: str | None = None
    one_device_only: bool = False


IMPLEMENTATIONS = {
    "kmgpu": Implementation(
        runner="kmgpu_fit:run",
        settings={"batch_callback": False, "early_steps": False, **TECHNIQUES},
    ),
    "keras_fit": Implementation(runner="keras_fit:run", settings={"early_steps": False}),
    "keras_fit_tuned": Implementation(
        runner="keras_fit_tuned:run", settings={"steps_per_execution": 1, "prefetch": True}
    ),
    "keras_no_feeding": Implementation(
        runner="keras_no_feeding:run", settings={"steps_per_execution": 1}
    ),
    "pytorch_eager": Implementation(
        runner="pytorch:run_eager", framework=TORCH, one_device_only=True
    ),
    "pytorch_tuned": Implementation(
        runner="pytorch:run_tuned", framework=TORCH, one_device_only=True
    ),
}
