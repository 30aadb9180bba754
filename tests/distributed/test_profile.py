"""What a profile makes of a collective's times."""

import pytest

from autopar.distributed.profile import latency_and_rate

SIZES = [2**26, 2**28, 2**30, 2**32]


@pytest.mark.parametrize(("ranks", "largest"), [(2, 2**26), (64, 2**30), (1024, 2**32), (16384, 2**32)])
def test_a_rings_bandwidth_is_found_however_long_its_latency(ranks, largest):
    hop, rate, tried = 5e-6, 3.4e11, []

    def seconds(share, _calls):
        tried.append(4 * ranks * share)
        return (ranks - 1) * hop + tried[-1] / rate

    assert latency_and_rate(seconds, ranks, SIZES) == (pytest.approx((ranks - 1) * hop, 0.01), pytest.approx(rate))
    assert max(tried) == largest


def test_a_time_that_noise_has_made_too_short_gives_a_finite_rate():
    _, rate = latency_and_rate(lambda _, calls: 1.0 if calls > 1 else 0.9, 8, SIZES[:1])
    assert 0 < rate < 20 * SIZES[0]
