import math

import numpy as np
import pytest

from qba_gym import surrogate
from qba_gym.baselines import AA, FCFS, PSF, QBA

Moments = surrogate.Moments


@pytest.fixture(scope="module")
def fitted():
    return surrogate.fit()


def test_the_authors_calibration_and_promotion_counts(fitted):
    figures = (*fitted.service, fitted.simulated_wait, fitted.mean_wait(FCFS(), 30))
    assert figures == pytest.approx((0.33327364, 0.14879920, 1.27299553, 0.15188933), abs=5e-9)
    assert fitted.servers == 11
    assert [run[1:] for run in fitted.promotions[AA()]] == [
        (count, 750) for count in (256, 340, 363, 513, 705)
    ]
    assert [run[1:] for run in fitted.promotions[QBA()]] == [
        (count, 750) for count in (225, 297, 334, 527, 652)
    ]


def test_the_closure_interpolates_holds_its_ends_and_is_capped(fitted):
    assert [fitted.promoted_share(AA(), rate) * 750 for rate in (1, 26, 99)] == pytest.approx([256, 298, 705])
    assert surrogate.Surrogate(**vars(fitted) | {"long_share": 0.5}).promoted_share(QBA(), 33) == 0.2


def test_the_rules_are_ordered_as_in_the_paper(fitted):
    for rate in range(27, 33):
        psf, qba, aa, fcfs = (fitted.mean_wait(rule, rate) for rule in (PSF(), QBA(), AA(), FCFS()))
        assert psf < min(qba, aa) <= max(qba, aa) < fcfs


def test_an_unstable_load_says_so(fitted):
    with pytest.raises(surrogate.UnstableLoad, match=r"unstable \(ρ = 1.03"):
        fitted.mean_wait(QBA(), 34)
    with pytest.raises(surrogate.UnstableLoad):
        surrogate.fit(100)


def test_m_m_1_and_pollaczek_khinchine():
    assert surrogate.allen_cunneen(3, Moments(0.25, 2 * 0.25**2), 1) == pytest.approx(0.75 / (4 - 3))
    assert surrogate.allen_cunneen(3, Moments(0.25, 0.4), 1) == pytest.approx(3 * 0.4 / (2 * (1 - 0.75)))


@pytest.mark.parametrize(("servers", "load"), [(2, 1.0), (5, 4.5), (100, 70.0), (3, 0.0)])
def test_m_m_n(servers, load):
    busy = load**servers / math.factorial(servers) / (1 - load / servers)
    waits = busy / (sum(load**count / math.factorial(count) for count in range(servers)) + busy)
    assert surrogate.erlang_c(servers, load) == pytest.approx(waits)
    assert surrogate.allen_cunneen(load, Moments(1, 2), servers) == pytest.approx(waits / (servers - load))


def test_one_server_gives_cobhams_priority_waits():
    residual = 3 * 0.4 / 2
    assert surrogate.priority_waits(3, Moments(0.25, 0.4), 1, 0.3) == pytest.approx(
        (residual / 0.7, residual / (0.7 * 0.25))
    )


def test_service_moments_follow_equations_1_to_4():
    p, d = np.random.default_rng(0).integers(1, 500, (2, 100))
    square = (
        4
        + 2 * 2 * (3 * p.mean() + 5 * d.mean())
        + 9 * (p * p).mean()
        + 25 * (d * d).mean()
        + 30 * (p * d).mean()
    )
    assert surrogate.service_moments(p, d, 2, 3, 5) == pytest.approx(
        (2 + 3 * p.mean() + 5 * d.mean(), square)
    )
    assert surrogate.service_moments([129], [9], 1, 10, 100, chunk=128, block=8).mean == 221


def test_parallelism_and_predicted_rates():
    assert (surrogate.effective_parallelism(128, 8), surrogate.effective_parallelism(128, 8, 11.7)) == (
        16,
        11,
    )
    assert surrogate.predicted_rates(100, 0.2, short_to_long=0.1, long_to_short=0.4) == pytest.approx(
        (80, 20)
    )
    assert surrogate.predicted_rates(100, 0.2, long_to_short=0.5) == pytest.approx((90, 10))
