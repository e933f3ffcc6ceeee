import pytest
import torch

from tests.cures.faults import FAULTS
from tests.cures.two_ranks import CASES
from tests.guard.test_ranks import launch
from tests.support import assert_identical


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    code, output = launch("all", folder, module="tests.cures.two_ranks")
    assert code == 0, output
    return [torch.load(folder / f"{rank}.pt") for rank in (0, 1)]


@pytest.mark.parametrize(("name", "entry"), CASES)
def test_both_ranks_take_the_cure_that_one_has_found(results, name, entry):
    first, second = (result[name, entry] for result in results)
    assert_identical(first, second)
    assert first["fixes"] == [(FAULTS[name].kind, 1)] and first["lost"] == 10 and first["score"] > 0.97
