import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lmkiln.data.batching import Examples
from lmkiln.data.micro_batches import Layout

rows = st.lists(st.lists(st.sampled_from([0, 1, 256, 70_000]), min_size=2, max_size=12), min_size=1, max_size=30)


def examples_of(rows):
    return Examples.of([(np.array(ids), np.ones(len(ids), bool)) for ids in rows])


@given(rows)
def test_each_distinct_prefix_is_computed_exactly_once(rows):
    (batch,) = Layout(share_prefixes=True, micro_batch_tokens=10_000).micro_batches(examples_of(rows))
    prefixes = {tuple(ids[:length]) for ids in rows for length in range(1, len(ids))}
    assert len(batch.targets.places) == len(prefixes)
    assert batch.ids.numel() < len(prefixes) + 32


@given(rows, st.booleans(), st.integers(1, 60), st.integers(1, 5))
def test_ranks_get_equally_many_passes_and_together_every_target_once(rows, share, tokens, ranks):
    dealt = [Layout(share, tokens).micro_batches(examples_of(rows), rank, ranks) for rank in range(ranks)]
    assert len({len(batches) for batches in dealt}) == 1
    targets = [token for batches in dealt for batch in batches for token in batch.targets.ids.tolist()]
    assert sorted(targets) == sorted(token for ids in rows for token in ids[1:])


@given(rows, st.booleans(), st.integers(1, 60), st.integers(1, 5))
def test_a_pair_is_never_parted_and_each_target_knows_its_example(rows, share, tokens, ranks):
    rows, layout = rows + rows[::-1], Layout(share, tokens, together=2)
    found = []
    for batch in (batch for rank in range(ranks) for batch in layout.micro_batches(examples_of(rows), rank, ranks)):
        assert (batch.members[::2] + 1).tolist() == batch.members[1::2].tolist()
        assert not (batch.members[::2] % 2).any()
        found += zip(batch.members[batch.targets.owners].tolist(), batch.targets.ids.tolist(), strict=True)
    assert sorted(found) == sorted((number, token) for number, ids in enumerate(rows) for token in ids[1:])
