"""Spends less of the host's time on steps that are too short to hide it."""

import time
from collections.abc import Iterator

from kmgpu.engines.protocol import Batch, FusingProgram, Program, Result

# The progress bar redraws no more often, and Ctrl-C should not have to wait longer.
GLANCE_SECONDS = 0.05
# Longer steps gain little from sharing a call.
SHORT_STEP_SECONDS = 0.005
# Building the loop takes a while, which a few steps would not win back.
STEPS_BEFORE_FUSING = 64


class Pacer:
    """Runs the batches of a parcel one at a time, or several in a call once they prove short."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._fusing = program if isinstance(program, FusingProgram) else None
        self._steps = 0
        self._step_seconds = 0.0

    def calls(self, parcels: Iterator[list[Batch]], fuse: bool) -> Iterator[list[Batch]]:
        for parcel in parcels:
            while parcel:
                count = self._steps_in_a_call() if fuse else 1
                yield parcel[:count]
                del parcel[:count]  # frees their device memory

    def run(self, batches: list[Batch]) -> list[Result]:
        start = time.perf_counter()
        if self._fusing and len(batches) > 1:
            results = self._fusing.run_several(batches)
        else:
            results = [self.program(batch) for batch in batches]
        self._steps += len(batches)
        self._step_seconds = (time.perf_counter() - start) / len(batches)
        return results

    def _steps_in_a_call(self) -> int:
        short = 0 < self._step_seconds < SHORT_STEP_SECONDS
        if self._fusing and short and self._steps >= STEPS_BEFORE_FUSING:
            return int(GLANCE_SECONDS / self._step_seconds)
        return 1
