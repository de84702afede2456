"""Real jobs of several ranks over gloo, on loopback."""

import json
import os
import socket
import subprocess
import sys

from tests.support import ROOT, until

QUIET = {
    "GLOO_SOCKET_IFNAME": "lo",
    "MASTER_ADDR": "127.0.0.1",
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "PYTHONPATH": str(ROOT),
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


def torchrun():
    """Python's arguments for two ranks on this machine."""
    meeting = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    return ["-m", "torch.distributed.run", "--nproc-per-node", "2", *meeting]


def run_together(commands, folder, timeout=280):
    """Each is its arguments and its own variables. All must succeed. Returns their output."""
    shared = {**os.environ, **QUIET, "MASTER_PORT": free_port()}
    shared.setdefault("AIOCACHE_DIR", str(folder / "cache"))
    with open(log := folder / ".output", "w") as output:
        processes = [
            subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                env={**shared, **variables},
                cwd=folder,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            for arguments, variables in commands
        ]
    try:
        until(
            lambda: any(codes := [each.poll() for each in processes]) or None not in codes, timeout
        )
        assert {each.poll() for each in processes} == {0}, log.read_text()[-6000:]
    finally:
        for process in processes:
            if process.poll() is None:
                os.killpg(process.pid, 9)
                process.wait()
    return log.read_text()


def run_script(name, folder, *arguments, ranks=2):
    """Each rank is a machine of its own."""
    machine = {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": "1", "LOCAL_RANK": "0"}
    launcher = [{**machine, "RANK": str(n), "NODE_RANK": str(n)} for n in range(ranks)]
    command = ["-m", f"tests.frameworks.{name}", *arguments]
    for old in folder.glob("rank-*.json"):
        old.unlink()
    run_together([(command, each if ranks > 1 else {}) for each in launcher], folder)
    return recorded(folder)


def recorded(folder):
    """What the ranks saved, by case and then by rank."""
    records = [json.loads(path.read_text()) for path in sorted(folder.glob("rank-*.json"))]
    return {case: [record[case] for record in records] for case in records[0]}
