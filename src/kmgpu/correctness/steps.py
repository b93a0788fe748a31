"""A model whose `train_step` is written by hand, as each back end requires, and changes nothing."""

from typing import Any

import keras


class OwnStep(keras.Model):
    def train_step(self, *arguments: Any) -> Any:
        if keras.backend.backend() == "jax":
            return self._stateless_step(*arguments)
        return self._stateful_step(*arguments)

    def _stateful_step(self, batch: Any) -> Any:
        import tensorflow as tf

        x, y = batch
        with tf.GradientTape() as tape:
            loss = self.compute_loss(x, y, self(x, training=True))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        self.metrics[0].update_state(loss)
        return {"loss": self.metrics[0].result()}

    def _stateless_step(self, state: Any, batch: Any) -> Any:
        import jax

        weights, others, slots, totals = state
        x, y = batch

        def objective(weights: Any) -> Any:
            y_pred, _ = self.stateless_call(weights, others, x, training=True)
            return self.compute_loss(x, y, y_pred)

        loss, gradients = jax.value_and_grad(objective)(weights)
        weights, slots = self.optimizer.stateless_apply(slots, gradients, weights)
        totals = self.metrics[0].stateless_update_state(totals, loss)
        return {"loss": self.metrics[0].stateless_result(totals)}, (weights, others, slots, totals)
