from lmkiln.training import throughput
from lmkiln.training.job import Events


def test_a_run_of_days_says_so_and_how_to_shorten_it_before_its_first_step_ends(monkeypatch):
    clock, notes = [0.0], []
    monkeypatch.setattr(throughput.time, "monotonic", lambda: clock[0])
    events = Events(None)
    events.note = notes.append
    watcher = throughput.Throughput(events, steps=8640, seconds_before=0)
    for number, seconds in enumerate([9, 5, 4, 3, 3, 3], 1):
        clock[0] += seconds
        watcher.reached(number / 10)
    assert notes == [f"At 30 s a step, training takes about 3.0 days in all. {throughput.WAYS_TO_SHORTEN}"]
