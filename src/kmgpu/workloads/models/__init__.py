"""Builders `(sample_shape, classes) -> keras.Model`. Every model puts out logits."""
