"""The error that stops a benchmark run before it measures anything."""


class BenchError(ValueError):
    """The run cannot be done as asked. The message says why, and what to do."""
