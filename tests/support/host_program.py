"""Runs a Linux program from Windows' Python under Wine: `python host_program.py PROGRAM WORDS...`.

Wine can start one, but can neither wait for it nor read its output. So both go through files.
"""

import _winapi
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

log, status, script = (Path(f"host-{os.getpid()}.{suffix}") for suffix in ("log", "status", "sh"))
line = f"{shlex.join(sys.argv[1:])} >{log} 2>&1; echo $? >{status}.new; mv {status}.new {status}"
script.write_bytes(f"export PATH=/usr/bin:/bin; unset TEMP TMP; {line}".encode())
_winapi.CreateProcess(None, f"Z:/bin/sh {script}", None, None, False, 0, None, None, subprocess.STARTUPINFO())
deadline = time.monotonic() + 1200
while not status.exists() and time.monotonic() < deadline:
    time.sleep(0.1)
sys.stderr.buffer.write(log.read_bytes())
sys.exit(int(status.read_bytes()))
