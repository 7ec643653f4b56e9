"""What a store in a bucket costs. It writes under a new prefix of BUCKET, and removes that again."""

import argparse
import os
import tempfile
import uuid
from contextlib import closing
from pathlib import Path

from harness import print_setting, print_table, seconds_of

from lmkiln.store.opening import open_store
from lmkiln.training.checkpoint_store import CHECKPOINT, CheckpointStore, checkpoint_key, remove_checkpoints

MEGABYTES, SMALL_ARTIFACTS = 256, 200


def measure(homes: Path) -> list[tuple[str, str]]:
    data, key = os.urandom(MEGABYTES * 10**6), checkpoint_key("run", 1)
    os.environ["LMKILN_HOME"] = str(homes / "first")
    store, names = open_store(), [("small", str(number)) for number in range(SMALL_ARTIFACTS)]
    building = seconds_of(lambda: [store.find_or_build(*name, {}, _writer(b"x")) for name in names])
    confirming = seconds_of(lambda: store.find_all(names))
    with closing(keeper := CheckpointStore("run", print)):
        saving = seconds_of(lambda: keeper.keep(store.local.find_or_build(CHECKPOINT, key, {}, _writer(data))))
        uploading = seconds_of(keeper.close)
    os.environ["LMKILN_HOME"] = str(homes / "second")
    fetching = seconds_of(lambda: open_store().find(CHECKPOINT, key))
    remove_checkpoints("run")
    for name in names:
        store.remove(*name)
    return [
        (f"The steps wait for a checkpoint of {MEGABYTES} MB", f"{saving:.2f} s"),
        ("It then uploads beside them", f"{uploading:.2f} s"),
        ("Another machine fetches and checks it", f"{fetching:.2f} s"),
        ("Storing a small artifact", f"{1000 * building / SMALL_ARTIFACTS:.1f} ms"),
        ("Confirming one that the machine has", f"{1000 * confirming / SMALL_ARTIFACTS:.1f} ms"),
    ]


def _writer(data: bytes):
    return lambda out: {"bytes": (out / "data").write_bytes(data)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bucket", metavar="BUCKET")
    os.environ["LMKILN_STORE"] = f"s3://{parser.parse_args().bucket}/{uuid.uuid4().hex}"
    print_setting("s3fs")
    with tempfile.TemporaryDirectory() as folder:
        print_table(["Work", "Time"], measure(Path(folder)))
