import signal
import subprocess
import sys

import pytest

from lmkiln.runtime.processes import interruptibly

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
