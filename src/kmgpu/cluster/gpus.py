"""Which machine each worker's GPUs are on, and how workers that see the same ones divide them."""

import contextlib
import itertools
import os
import socket
from pathlib import Path
from typing import NamedTuple

import pynvml

from kmgpu import cluster
from kmgpu.cluster.environment import ClusterError

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class VisibleGpus(NamedTuple):
    # The host's id as NCCL has it, and its GPUs' UUIDs, since SLURM hides other tasks' GPUs.
    machine: str
    gpus: list[str]  # as CUDA_VISIBLE_DEVICES names them


def visible_gpus() -> VisibleGpus:
    """Returns the GPUs that this process sees, without starting CUDA."""
    installed = [] if os.environ.get("JAX_PLATFORMS") == "cpu" else _installed_gpus()
    gpus = [str(index) for index in range(len(installed))]
    if installed and (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        names = map(str.strip, listed.split(","))  # CUDA stops at the first that names no GPU
        gpus = list(itertools.takewhile(lambda x: x in gpus or x[:4] in ("GPU-", "MIG-"), names))
    host = os.environ.get("NCCL_HOSTID", socket.gethostname())
    return VisibleGpus(" ".join([host, *installed]), gpus)


def span_machines() -> bool:
    """Whether NCCL connects some of the workers over the network. All workers must call it."""
    if cluster.worker_count() == 1:
        return False
    # NCCL tells machines apart in the same way.
    host = os.environ.get("NCCL_HOSTID") or socket.gethostname() + _BOOT_ID.read_text()
    return len(set(cluster.all_gather(host))) > 1


def share_of(index: int, views: list[VisibleGpus]) -> range:
    """Returns which of its visible GPUs a worker gets, by position. All must get equally many."""
    shares = []
    for worker, view in enumerate(views):
        sharers = [other for other, seen in enumerate(views) if seen == view]
        each, left_over = divmod(len(view.gpus), len(sharers))
        if left_over:
            raise ClusterError(
                f"{len(sharers)} workers cannot have equal shares of the GPUs "
                f"{','.join(view.gpus)}. Start another number of workers, or choose GPUs with "
                "CUDA_VISIBLE_DEVICES, which hides them all when it is empty."
            )
        first = sharers.index(worker) * each
        shares.append(range(first, first + each))
    if len(set(map(len, shares))) > 1:
        counts = ", ".join(str(len(share)) for share in shares)
        raise ClusterError(f"Workers need equally many GPUs, but they have {counts}.")
    return shares[index]


def _installed_gpus() -> list[str]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:  # no NVIDIA driver
        return []
    uuids = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        with contextlib.suppress(pynvml.NVMLError):  # the GPU is another job's
            uuids.append(pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(index)))
    pynvml.nvmlShutdown()
    return uuids
