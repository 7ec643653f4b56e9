import json
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from typer.testing import CliRunner

from lmkiln.cli.cache import app
from lmkiln.runtime.errors import KilnError
from lmkiln.store import inventory, pruning
from lmkiln.store.artifact import Composite, manifest_bytes
from lmkiln.store.folder import noting_use
from lmkiln.store.opening import open_store, using_store
from lmkiln.store.s3 import PIECE_BYTES, Objects, StoreUnavailable
from lmkiln.store.shared import Bucket, SharedStore
from tests.s3_stand_in import CUT, DROP, LOSE_REPLY

KEY, PARTS = "a" * 32, ("b" * 32, "c" * 32)
FILES = {"empty": b"", "deep/er [1]*.txt": b"text", "weights": random.Random(0).randbytes(3000)}


@pytest.fixture
def machine(bucket, tmp_path, monkeypatch):
    """Each name is a machine with a copy of its own."""
    monkeypatch.setenv("LMKILN_STORE", url := f"s3://{bucket.name}/team/store")
    return lambda name: SharedStore(tmp_path / name, Bucket(Objects(url)))


def make(store, files=FILES, key=KEY, stage="made", before=lambda: None):
    def write(out):
        before()
        for name, data in files.items():
            (out / name).parent.mkdir(exist_ok=True)
            (out / name).write_bytes(data)
        return {"files": len(files)}

    return store.find_or_build(stage, key, {}, write)


def make_whole(store):
    return store.find_or_build("whole", KEY, {}, lambda out: Composite({}, tuple(make(store, key=k) for k in PARTS)))


def read(artifact):
    files = (path for path in artifact.path.rglob("*") if path.is_file())
    return {str(path.relative_to(artifact.path)): path.read_bytes() for path in files}


def stored(bucket, ending=""):
    return [each for each in bucket.objects.all() if each.key.endswith(ending) and not each.key.endswith("/used")]


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def cache(*arguments):
    return json.loads(CliRunner().invoke(app, [*arguments, "--json"], catch_exceptions=False).stdout)


def test_a_second_machine_gets_hits_and_fetches_each_file_once(machine, s3):
    built, noted = make_whole(machine("one")), set()
    with noting_use(lambda *name: noted.add(name)):
        found = make_whole(machine("two"))
    assert (built.cached, found.cached, found.checksum) == (False, True, built.checksum)
    assert [read(part) for part in found.parts] == [FILES, FILES]
    assert noted == {("whole", KEY), *(("made", key) for key in PARTS)}
    s3.requests.clear()
    assert make_whole(machine("two")).cached
    assert [(method, path.rpartition("/")[2]) for method, path in s3.requests] == [("GET", "manifest.json")] * 3


def test_a_worker_or_a_plan_leaves_the_parts_in_the_bucket(machine):
    built = make_whole(machine("one"))
    assert machine("two").find("whole", KEY, fetch_parts=False).checksum == built.checksum
    assert machine("two").local.keys("made") == []
    assert len(machine("two").find("whole", KEY).parts) == 2


def test_machines_that_build_one_key_at_once_all_end_with_the_winners_files(machine, bucket):
    all_building = threading.Barrier(4)

    def build(name):
        return make(machine(name), {"first": name.encode(), "second": name.encode()}, before=all_building.wait)

    with ThreadPoolExecutor(4) as pool:
        artifacts = list(pool.map(build, "wxyz"))
    (winner,) = (name for name, artifact in zip("wxyz", artifacts, strict=True) if not artifact.cached)
    assert [read(artifact) for artifact in artifacts] == [{"first": winner.encode(), "second": winner.encode()}] * 4
    assert len(stored(bucket)) == 3


@pytest.mark.parametrize("name", ["weights", "manifest.json"])
@pytest.mark.parametrize("spoil", [lambda data: None, lambda data: data[:-9], lambda data: flip(data, len(data) // 2)])
def test_damage_in_the_bucket_is_noticed_and_only_that_part_is_rebuilt(machine, bucket, name, spoil):
    make_whole(machine("one"))
    victim = next(each for each in stored(bucket, name) if PARTS[0] in each.key)
    data = spoil(victim.get()["Body"].read())
    victim.put(Body=data) if data else victim.delete()
    rebuilt = make_whole(machine("two"))
    assert [rebuilt.cached, *(part.cached for part in rebuilt.parts)] == [False, False, True]
    assert read(rebuilt.parts[0]) == FILES
    assert [read(part) for part in machine("three").find("whole", KEY).parts] == [FILES, FILES]


def test_a_damaged_copy_is_fetched_again_and_an_emptied_bucket_is_filled_again(machine, bucket):
    (make(machine("one")).path / "weights").write_bytes(flip(FILES["weights"], 7))
    assert read(machine("one").find("made", KEY)) == FILES
    bucket.objects.all().delete()
    assert make(machine("one")).cached
    assert read(machine("two").find("made", KEY)) == FILES


def test_our_files_do_not_give_way_to_a_winner_that_is_damaged(machine, bucket):
    def lose_to_a_damaged_one():
        make(machine("other"), {"weights": b"theirs"})
        stored(bucket, "weights")[0].put(Body=b"rotten")

    assert read(make(machine("one"), before=lose_to_a_damaged_one)) == FILES
    assert read(machine("two").find("made", KEY)) == FILES


def test_a_manifest_that_names_a_file_outside_its_folder_is_not_followed(machine, bucket, tmp_path):
    make(machine("one"), {"file": b""})
    manifest = machine("one").bucket.manifest("made", KEY)
    manifest["files"] = {"../../../outside": manifest["files"]["file"]}
    stored(bucket, "manifest.json")[0].put(Body=manifest_bytes(manifest))
    assert machine("one").bucket.manifest("made", KEY) is None
    assert machine("two").find("made", KEY) is None


@pytest.mark.parametrize("fault", [500, 503, 429, DROP, LOSE_REPLY, CUT])
def test_every_kind_of_call_is_retried(machine, s3, fault):
    files, attempts = {"small": b"text", "large": random.Random(1).randbytes(2 * PIECE_BYTES + 5)}, Counter()

    def spoil_first_attempts(request):
        attempts[request] += 1
        # moto forgets an upload once it is complete, where S3 answers a repeated completion as before.
        is_completion = request.method == "POST" and "uploadId" in request.path
        return fault if attempts[request] == 1 and not (is_completion and fault in (LOSE_REPLY, CUT)) else None

    s3.fault = spoil_first_attempts
    make(machine("one"), files)
    assert read(machine("two").find("made", KEY)) == files


def test_a_lost_reply_to_the_manifest_does_not_make_the_winner_delete_its_files(machine, s3):
    faults = [LOSE_REPLY]
    s3.fault = lambda sent: faults.pop() if faults and sent.method == "PUT" and sent.path.endswith(".json") else None
    assert not make(machine("one")).cached
    assert not faults
    assert read(machine("two").find("made", KEY)) == FILES


@pytest.mark.parametrize(("status", "message", "attempts"), [(403, "refused access", 1), (500, "cannot be reached", 6)])
def test_a_refusal_is_not_retried_and_an_outage_is_given_up(machine, s3, status, message, attempts):
    s3.fault = lambda request: status
    with pytest.raises(StoreUnavailable, match=message):
        make(machine("one"))
    assert len(s3.requests) == attempts


def test_work_outlives_a_failed_upload_and_nobody_sees_half_of_it(machine, s3):
    s3.fault = lambda request: 500 if request.method == "PUT" and request.path.endswith("weights") else None
    with pytest.raises(StoreUnavailable):
        make(machine("one"))
    s3.fault = lambda request: None
    assert machine("two").find("made", KEY) is None
    assert make(machine("one")).cached
    assert read(machine("two").find("made", KEY)) == FILES


@pytest.mark.parametrize(
    ("location", "message"),
    [("s3://no-such-bucket/x", "does not exist"), ("gs://b", "must be"), ("s3://id:hunter2@b/x", "AWS variables")],
)
def test_a_wrong_location_is_explained(bucket, location, message):
    with pytest.raises(KilnError, match=message) as error, using_store(location):
        make(open_store())
    assert "hunter2" not in str(error.value)


def test_a_listing_of_several_pages_is_whole(machine, s3, bucket, monkeypatch):
    from s3fs import S3FileSystem

    keys, call = [f"{KEY}-{step}" for step in range(5)], S3FileSystem.call_s3
    monkeypatch.setattr(S3FileSystem, "call_s3", lambda *args, **settings: call(*args, **settings, MaxKeys=2))
    for key in keys:
        bucket.put_object(Key=f"team/store/checkpoint/{key}/manifest.json", Body=b"{}")
    assert machine("one").keys("checkpoint", KEY) == keys
    assert len(s3.requests) >= 3


def test_verify_reads_the_bucket_and_a_whole_copy_then_mends_it(machine, bucket):
    make(machine("one"))
    assert cache("verify")["damaged"] == []
    stored(bucket, "weights")[0].put(Body=flip(FILES["weights"], 0))
    assert [entry["problems"] for entry in cache("verify")["damaged"]] == [["weights has changed in the bucket"]]
    assert make(machine("one")).cached
    assert read(machine("two").find("made", KEY)) == FILES


def test_prune_frees_this_machines_copy_and_the_bucket_only_when_asked(machine, bucket, monkeypatch):
    # As if the run that made them had ended.
    monkeypatch.setattr(pruning, "in_use_since", lambda root: float("inf"))
    make(open_store()), make(open_store(), stage="train"), make(machine("other"), key=PARTS[0])
    bucket.put_object(Key=f"team/store/made/{PARTS[1]}/arriving/file", Body=b"x")
    bucket.put_object(Key="team/store/photos/2020/a.jpg", Body=b"x")
    before = len(stored(bucket))
    assert len(cache("list")["artifacts"]) == 4
    assert len(cache("prune", "--yes")["artifacts"]) == 2
    assert (inventory.holdings(open_store().local), len(stored(bucket))) == ([], before)
    spared = cache("prune", "--yes", "--bucket")["spared"]
    assert {entry["stage"]: entry["reason"] for entry in spared} == {"made": "in use", "train": "trained weights"}
    tomorrow = time.time() + 2 * 86_400
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    assert len(pruning.plan_pruning(open_store(), tomorrow).taken) == 1


def test_pruning_by_name_takes_a_training_with_its_checkpoints_and_nothing_else(machine, bucket):
    for stage, key in [("train", KEY), ("job", KEY), ("checkpoint", f"{KEY}-01"), ("train", PARTS[0])]:
        make(machine("other"), {"file": b"x"}, key, stage)
    assert len(pruning.prune_named(open_store(), [("train", KEY), ("absent", KEY)]).taken) == 3
    assert {each.key.split("/")[3] for each in stored(bucket)} == {PARTS[0]}
