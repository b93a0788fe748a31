"""The trainer's own errors."""

import contextlib
from collections.abc import Iterator

from kmgpu.engines.protocol import Engine


class SplitError(ValueError):
    """The model would not give its one-device result on several devices."""


@contextlib.contextmanager
def memory_errors_explained(engine: Engine) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not engine.is_out_of_memory(error):
            raise
        raise MemoryError(
            f"A step ran out of memory on {', '.join(engine.devices)}. Use a smaller batch_size "
            "(it is the global batch), more devices, mixed precision, or the optimizer's "
            "gradient_accumulation_steps."
        ) from error
