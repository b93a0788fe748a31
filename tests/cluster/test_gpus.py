import pytest

from kmgpu.cluster.environment import ClusterError
from kmgpu.cluster.gpus import VisibleGpus, share_of, span_machines, visible_gpus


def test_workers_that_see_the_same_gpus_divide_them():
    a, b = VisibleGpus("a", ["0", "1", "2", "3"]), VisibleGpus("b", ["5", "7"])
    assert [list(share_of(i, [a, b, a])) for i in range(3)] == [[0, 1], [0, 1], [2, 3]]
    assert not share_of(1, [VisibleGpus("a", [])] * 2)
    with pytest.raises(ClusterError, match="3 workers cannot have equal shares"):
        share_of(0, [a, a, a])
    with pytest.raises(ClusterError, match="they have 4, 2"):
        share_of(0, [a, b])


@pytest.mark.parametrize(
    ("visible", "gpus"),
    [(None, ["0", "1"]), ("", []), ("1, 0", ["1", "0"]), ("1,-1,0", ["1"]), ("GPU-b", ["GPU-b"])],
)
def test_hidden_gpus_are_not_visible(visible, gpus, monkeypatch):
    monkeypatch.setattr("kmgpu.cluster.gpus._installed_gpus", lambda: ["GPU-a", "GPU-b"])
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert visible_gpus().gpus == gpus


@pytest.mark.parametrize(
    ("other", "spans"),
    [
        (("a", "boot 1", ""), False),
        (("b", "boot 1", ""), True),  # another container
        (("a", "boot 2", ""), True),  # another machine of the same name
        (("a", "boot 1", "rank-1"), True),
    ],
)
def test_workers_span_machines_where_nccl_tells_them_apart(other, spans, monkeypatch, tmp_path):
    assert not span_machines()
    said = []
    monkeypatch.setattr("kmgpu.cluster.worker_count", lambda: 2)
    monkeypatch.setattr("kmgpu.cluster.all_gather", lambda own: said.append(own) or said)
    monkeypatch.setattr("kmgpu.cluster.gpus._BOOT_ID", tmp_path / "boot_id")

    def asked_on(name, boot_id, nccl_host):
        monkeypatch.setattr("socket.gethostname", lambda: name)
        (tmp_path / "boot_id").write_text(boot_id)
        monkeypatch.setenv("NCCL_HOSTID", nccl_host)
        return span_machines()

    asked_on("a", "boot 1", "")
    assert asked_on(*other) == spans
