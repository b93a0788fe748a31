"""The JAX engine: one program for all devices, under `shard_map`."""
