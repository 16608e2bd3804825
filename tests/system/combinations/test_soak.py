"""Short rounds of `make soak`, in which each event comes once."""

import pytest

import combinations as table
from devices import what_is_missing
from soak import run_round


@pytest.mark.skipif(what_is_missing() is not None, reason=str(what_is_missing()))
@pytest.mark.parametrize("features", [{table.EXPORT, table.WRITE_LOG}, {table.MEMORY, table.SPILL}], ids=table.describe)
def test_a_round_of_the_soak(features):
    run_round(1, 0, features)
