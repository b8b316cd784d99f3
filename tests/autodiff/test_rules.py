import pytest

from tests.autodiff import cases
from tests.autodiff.checking import check


@pytest.mark.parametrize("case", cases.ALL, ids=str)
def test_gradients_match_finite_differences(case):
    check(case)
