"""Runs whole programs."""

import subprocess
import sys
import sysconfig
from pathlib import Path

from ranks import DEADLINE

COMMAND = Path(sysconfig.get_path("scripts"), "convoke")
TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
