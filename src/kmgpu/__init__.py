"""Train an unchanged Keras model on many devices, to the same result as on one."""

__version__ = "0.1.0"
