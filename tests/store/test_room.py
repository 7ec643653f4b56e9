import resource
import subprocess
import sys
from contextlib import contextmanager

import pytest

from lmkiln.store.disk_space import DiskFull
from lmkiln.store.opening import open_store

KEY, MEGABYTE = "a" * 32, 1 << 20
# The store is a file system of 2 MB that only this script sees.
ON_A_SMALL_DISK = """
mount -t tmpfs -o size=2m none "$LMKILN_HOME"
build() { "$0" -c "
import sys
from lmkiln.store.opening import open_store
open_store().find_or_build('made', '$1' * 32, {}, lambda out: {'bytes': (out / 'file').write_bytes(bytes(1_200_000))})
" 2>&1 | tail -2; }
lmkiln() { "$0" -c "from lmkiln.cli.cache import app; app()" "$@"; }
build a; build b; ls "$LMKILN_HOME/store/made"
cat /dev/zero > "$LMKILN_HOME/rest" 2> /dev/null
lmkiln prune --yes; build b; lmkiln verify
"""


@contextmanager
def little_room():
    """A limit on the size of files fails a write partway, as a full disk does, and needs no rights."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (MEGABYTE, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def by_python(path):
    path.write_bytes(bytes(2 * MEGABYTE))


def by_arrow(path):
    import pyarrow as pa

    with pa.OSFile(str(path), "wb") as file:
        file.write(bytes(2 * MEGABYTE))


def by_safetensors(path):
    import numpy as np
    from safetensors.numpy import save_file

    save_file({"weight": np.zeros(MEGABYTE)}, path)


@pytest.mark.parametrize("write", [by_python, by_arrow, by_safetensors])
def test_a_writer_without_room_gives_a_clear_error_and_leaves_nothing(write):
    def build():
        return open_store().find_or_build("made", KEY, {}, lambda out: write(out / "file") or {})

    with pytest.raises(DiskFull, match="lmkiln cache prune"), little_room():
        build()
    assert not list((open_store().root / "made").iterdir())
    assert not build().cached


def test_on_a_disk_that_is_really_full_pruning_works_and_the_run_then_does():
    own_mounts = ["unshare", "--user", "--map-root-user", "--mount"]
    if sys.platform != "linux" or subprocess.run([*own_mounts, "mount", "-t", "tmpfs", "none", "/mnt"]).returncode:
        pytest.skip("needs to mount a small file system in a namespace of its own")
    done = subprocess.run([*own_mounts, "sh", "-c", ON_A_SMALL_DISK, sys.executable], capture_output=True, text=True)
    assert done.stdout.count("The disk is full") == 1
    assert ("a" * 32 in done.stdout, "b" * 32 in done.stdout) == (True, False)
    assert "Freed 1 artifact" in done.stdout
    assert "Checked 1 artifact, 1.2 MB: none damaged" in done.stdout
