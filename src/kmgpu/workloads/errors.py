"""The error that reading a data set can raise."""


class DataError(ValueError):
    """A data set cannot be read. The message names the file and the cause."""
