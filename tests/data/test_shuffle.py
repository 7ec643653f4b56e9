import numpy as np

from lmkiln.data.batching import MOST_KEPT, shuffled


def test_an_order_too_large_to_keep_still_has_each_example_once_and_is_well_mixed():
    count = MOST_KEPT + 12_345
    order = shuffled(np.arange(count), count, seed=0, epoch=0)
    assert (np.sort(order) == np.arange(count)).all()
    # Each is a chi-square with 1,023 degrees of freedom, or a few less: its deviation is 45.
    for first, second in [(np.arange(count), order), (order[:-1], order[1:])]:
        cells = np.bincount(first * 32 // count * 32 + second * 32 // count)
        assert 750 < ((cells - cells.mean()) ** 2 / cells.mean()).sum() < 1200


def test_a_place_among_a_trillion_depends_on_the_seed_and_the_epoch_alone():
    places, count = np.arange(10**11, 10**11 + 1000), 10**12
    order = shuffled(places, count, seed=0, epoch=0)
    assert 0.45 < order.mean() / count < 0.55
    assert order.max() < count
    assert shuffled(places[500:], count, seed=0, epoch=0).tolist() == order[500:].tolist()
    assert not set(order) & {*shuffled(places, count, seed=1, epoch=0), *shuffled(places, count, seed=0, epoch=1)}
