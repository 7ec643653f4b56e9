import signal
import subprocess
import sys

import pytest

from lmkiln.runtime.daemons import MARK, Service
from lmkiln.runtime.processes import hold, interruptibly, is_held

HOURS_IN_C = """
import hashlib, signal
from lmkiln.runtime.processes import interruptibly

def work():
    print(flush=True)
    hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1, 4096)

signal.signal(signal.SIGINT, signal.default_int_handler)
interruptibly(work)
"""


def test_ctrl_c_ends_a_process_in_the_middle_of_a_native_call():
    with subprocess.Popen([sys.executable, "-c", HOURS_IN_C], stdout=subprocess.PIPE) as child:
        try:
            child.stdout.readline()
            with pytest.raises(subprocess.TimeoutExpired):
                child.wait(0.2)
            child.send_signal(signal.SIGINT)
            assert child.wait(30) == -signal.SIGINT
        finally:
            child.kill()


def test_results_and_errors_reach_the_caller():
    assert interruptibly(lambda: 3) == 3
    with pytest.raises(ZeroDivisionError):
        interruptibly(lambda: 1 / 0)


def test_a_file_is_held_for_as_long_as_its_process_lives(tmp_path):
    path = tmp_path / "lock"
    assert not is_held(path)
    path.touch()
    code = "import sys, pathlib, lmkiln.runtime.processes as p; file = p.hold(pathlib.Path(sys.argv[1])); input('\\n')"
    with subprocess.Popen([sys.executable, "-c", code, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        assert is_held(path)
        with pytest.raises(BlockingIOError):
            hold(path, wait=False)
        child.kill()
        child.wait()
    assert not is_held(path)


def test_a_service_that_holds_no_lock_is_stopped_and_a_stranger_with_its_number_is_not():
    """The last release's services held none."""
    service, command = Service("mlflow"), ["sleep", "600"]
    with subprocess.Popen(command, env={MARK: str(service.record)}) as old, subprocess.Popen(command) as stranger:
        try:
            service.record.write_text(str(old.pid))
            assert service.stop()
            assert old.poll() == -signal.SIGTERM
            service.record.write_text(str(stranger.pid))
            assert (service.process, service.stop(), stranger.poll()) == (None, False, None)
        finally:
            old.kill()
            stranger.kill()
