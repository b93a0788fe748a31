"""The TensorFlow engine: a replica for each device, under `tf.distribute`."""
