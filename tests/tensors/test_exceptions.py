import numpy as np
import pytest
import scipy.linalg
import torch
from torch import distributions as D

from monai_nanguard.tensors.exceptions import is_numerical
from tests.support import INF, NAN


def among_ones(value, device):
    """So many that torch leaves the odd one out of its message."""
    values = torch.ones(5000, device=device)
    values[2500] = value
    return values


NUMERICAL = {
    "numpy eigh": lambda device: np.linalg.eigh(np.full((3, 3), NAN)),
    "numpy singular": lambda device: np.linalg.inv(np.zeros((2, 2))),
    "scipy": lambda device: scipy.linalg.eigh(np.full((3, 3), NAN)),
    "torch cholesky": lambda device: torch.linalg.cholesky(-torch.eye(2, device=device)),
    "nan mean": lambda device: D.Normal(among_ones(NAN, device), 1),
    "infinite scale": lambda device: D.Normal(0, among_ones(-INF, device)),
    "nan sample": lambda device: D.Normal(among_ones(0, device), 1).log_prob(among_ones(NAN, device)),
    "nan logits": lambda device: D.Categorical(logits=among_ones(INF, device)),
    "underflowed scale": lambda device: D.Normal(0, among_ones(-200, device).exp()),
    "underflowed concentration": lambda device: D.Dirichlet(among_ones(-200, device).exp()),
    "underflowed diagonal": lambda device: D.MultivariateNormal(
        torch.zeros(2, device=device), scale_tril=torch.tensor([0.0, -200], device=device).exp().diag()
    ),
}
BUGS = {
    "numpy shape": lambda device: np.linalg.inv(np.ones((2, 3))),
    "torch shape": lambda device: torch.linalg.inv(torch.ones(2, 3, device=device)),
    "negative scale": lambda device: D.Normal(0, among_ones(-1, device)),
    "negative scale beside inf and 0": lambda device: D.Normal(0, torch.tensor([INF, 0, -1], device=device)),
    "probability of 2": lambda device: D.Bernoulli(among_ones(2, device)),
    "0 outside the support": lambda device: D.LogNormal(among_ones(0, device), 1).log_prob(among_ones(0, device)),
    "sample's shape": lambda device: D.Normal(among_ones(0, device), 1).log_prob(torch.full((3,), NAN, device=device)),
    "other": lambda device: int("many"),
}


@pytest.mark.parametrize("name", [*NUMERICAL, *BUGS])
def test_bad_numbers_are_told_from_bugs(name, device):
    with pytest.raises((ValueError, RuntimeError)) as caught:
        {**NUMERICAL, **BUGS}[name](device)
    wrapped = RuntimeError("applying transform")
    wrapped.__cause__ = caught.value
    assert is_numerical(caught.value) == is_numerical(wrapped) == (name in NUMERICAL)


def test_an_error_that_is_its_own_cause():
    error = ValueError()
    error.__cause__ = error
    assert not is_numerical(error)
