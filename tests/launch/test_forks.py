"""A fork never lands in the middle of another thread's load."""

import subprocess
import sys

PROGRAM = """
import os, threading, time
from ptxwheel.loader import forks
from ptxwheel.logs import log

held, started = threading.Lock(), threading.Event()

def load():
    with forks.postponed(), held:
        started.set()
        time.sleep(0.3)
        log.info("a fork that had taken logging's lock would wait for this, and this for the fork")

threading.Thread(target=load).start()
started.wait()
import logging  # after ptxwheel, whose fork hook must still run first
child = os.fork()
with forks.postponed():  # both processes can load afterwards
    if child == 0:
        os._exit(held.locked())
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


def test_a_child_inherits_no_lock_that_a_load_held():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, timeout=60)
    assert done.stdout == "0\n" and not done.stderr, done.stderr
