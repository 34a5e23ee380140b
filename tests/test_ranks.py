"""Results are gathered over gloo, whatever the default group is."""

import pytest
from torch import distributed

from mcdrop.data import ranks


@pytest.mark.parametrize(
    ("backends", "is_default"),
    [("cuda:nccl", False), ("cpu:gloo,cuda:nccl", True), ("cpu:gloo", True)],
)
def test_the_group_that_gathers(tmp_path, monkeypatch, backends, is_default):
    used = []
    monkeypatch.setattr(distributed, "get_backend_config", lambda: backends)
    monkeypatch.setattr(distributed, "all_gather_object", lambda *given: used.append(given[2]))
    distributed.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        ranks.gathered(1, 2), ranks.gathered(2, 2)
        assert used[0] is used[1]
        assert (used[0] is distributed.group.WORLD) == is_default
        assert distributed.get_backend(used[0]) == "gloo"
    finally:
        distributed.destroy_process_group()
