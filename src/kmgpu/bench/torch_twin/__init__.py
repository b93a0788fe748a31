"""Rebuilds a Keras workload from native PyTorch layers, so that both train one architecture."""

from kmgpu.bench.torch_twin.graph import torch_twin

__all__ = ["torch_twin"]
