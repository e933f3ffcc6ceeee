"""Two real gloo processes on loopback. The scenarios are in two_ranks.py."""

import pytest

from tests.guard.test_ranks import agreed, launch


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("finite_ranks")
    code, output = launch("all", path, module="tests.finite.two_ranks")
    assert code == 0, output
    return path


def test_a_healthy_run_has_no_further_collective(folder):
    healthy, ignored = agreed(folder, "healthy"), agreed(folder, "ignored")
    assert (
        healthy["said"] == [] and healthy["collectives"] == ignored["collectives"] == 2 * 70 + 2
    )  # And two snapshots.


def test_every_rank_has_the_alert_and_one_saves_the_state(folder):
    assert agreed(folder, "warned")["said"] == [(60, "warned", "spike", 1)]
    assert [path.name for path in (folder / "out").glob("*.pt")] == ["before_60.pt"]


@pytest.mark.parametrize(("name", "action"), [("skipped", "skipped"), ("hot_voxel", "repaired")])
def test_one_ranks_spike_is_every_ranks_skip(folder, name, action):
    assert agreed(folder, name)["said"] == [(60, action, "spike", 1)]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("collapse", "collapse"),
        ("two_optimizers", "collapse"),
        ("bad_start", "spike"),
        ("saturated", "stall"),
    ],
)
def test_all_ranks_go_back_together(folder, name, cause):
    result = agreed(folder, name)
    assert [one[1:3] for one in result["said"]] == [("rolled_back", cause)]
    assert result["dice"] > 0.85
