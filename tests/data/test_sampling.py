from lmkiln.data.documents import Part
from lmkiln.data.tokenizer_sample import sample_texts


def sample(prepared, max_bytes, seed=0):
    batches = sample_texts(prepared.documents, "train", max_bytes, seed, prepared.spec.prompt)
    return [text for texts in batches for text in texts.to_pylist()]


def test_a_sample_is_bounded_seeded_and_from_all_over_the_training_side(prepare, sentences):
    prepared = prepare(sentences(4000))
    training, chosen = prepared.texts("train"), sample(prepared, 30_000)
    assert 24_000 < len("".join(chosen).encode()) < 36_000
    assert set(chosen) <= set(training)
    assert training.index(chosen[-1]) > 3500
    assert chosen == sample(prepared, 30_000) != sample(prepared, 30_000, seed=1)


def test_a_small_corpus_is_given_whole_and_in_its_template(prepare, captions, conditioned):
    prepared = prepare(captions, conditioned)
    assert sample(prepared, 10**6) == prepared.texts("train")


def test_one_uncut_book_is_sampled_in_passages(prepare, book):
    assert 50_000 < len("".join(sample(prepare(book(12_000), holdout=["x"]), 100_000)).encode()) < 140_000


def test_of_many_shards_only_some_are_read_for_a_sample_of_the_same_size(prepare, sentences, small_reads, monkeypatch):
    small_reads(5000, range_bytes=10_000)
    monkeypatch.setattr("lmkiln.data.tokenizer_sample.FEWEST_SHARDS", 5)
    monkeypatch.setattr("lmkiln.data.tokenizer_sample.FEWEST_SAMPLES", 1)
    prepared = prepare(sentences(4000))
    chosen = set(sample(prepared, 20_000))
    assert 16_000 < len("".join(chosen).encode()) < 24_000
    shards = [
        {text for batch in Part(shard).batches() for text in batch["text"].to_pylist()}
        for shard in prepared.documents.parts
    ]
    assert len(shards) > 20
    assert sum(bool(texts & chosen) for texts in shards) == 5
