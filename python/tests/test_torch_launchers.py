"""Whole programs, under torchrun and under `convoke run --gloo`."""

import json
import os
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path

import pytest
from programs import COMMAND, TORCHRUN, run

HERE = Path(__file__).parent
AS_GLOO = [COMMAND, "run", "--gloo", "--"]


def script(folder, source):
    (path := folder / "script.py").write_text(textwrap.dedent(source))
    return path


def test_a_program_that_asks_for_gloo_gets_convoke(tmp_path):
    source = """
        import datetime, pathlib, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
        model(torch.tensor([2.0 * dist.get_rank()])).backward()
        dist.monitored_barrier(dist.new_group(backend="gloo"), datetime.timedelta(seconds=200))
        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=0.2))
        threads = "".join(path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm"))
        print(f"<{dist.get_backend()} {float(model.module.weight.grad)} {'gloo' in threads}>")
        try:
            dist.recv(torch.ones(1), 1 - dist.get_rank())
        except RuntimeError as error:
            print(error)
    """
    output = run(*AS_GLOO, *TORCHRUN, script(tmp_path, source))
    assert output.count("<gloo 1.0 False>") == 2
    assert "convoke: " in output
    assert "after 0.2 s" in output


def test_torchrun_can_restart_a_job_whose_start_up_failed(tmp_path):
    source = """
        import os, threading, time, torch, torch.distributed as dist, convoke.torch
        attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
        if attempt == 0:
            # Rank 1 dies once rank 0 has told it where to meet.
            convoke.torch._meeting.Rank = convoke._rank.Rank if rank == 0 else lambda *_, **__: os._exit(3)
        elif rank == 0:
            time.sleep(2)
        dist.init_process_group("convoke")
        dist.all_reduce(total := torch.tensor(1))
        print(f"<{attempt} {int(total)}>")
    """
    assert run(*TORCHRUN, "--max-restarts=1", script(tmp_path, source)).count("<1 2>") == 2


@pytest.mark.parametrize(("framework", "package"), [("trainer", "transformers"), ("lightning", "lightning")])
def test_a_framework_reaches_gloos_losses(tmp_path, framework, package):
    if find_spec(package) is None:
        pytest.skip(f"this Python lacks {package}")
    model = os.getenv("CONVOKE_TEST_MODEL", HERE.parents[1] / "target/tools/distilgpt2")
    launcher, arguments = (TORCHRUN, [model]) if framework == "trainer" else ([sys.executable], [])

    def reports(name, *prefix):
        (folder := tmp_path / name).mkdir()
        command = [*prefix, *launcher, HERE / "frameworks.py", folder, framework, *arguments]
        run(*command, env=os.environ | {"HF_HUB_OFFLINE": "1"})
        return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]

    for theirs, ours in zip(reports("theirs"), reports("ours", *AS_GLOO), strict=True):
        print(theirs, ours)
        assert (theirs["threads"], ours["threads"], ours["backend"]) == (["gloo"], ["convoke"], "gloo")
        assert ours["losses"] == pytest.approx(theirs["losses"], rel=1e-5)
        assert ours["weights"] == pytest.approx(theirs["weights"], rel=1e-9)
        assert ours["losses"][-1] < ours["losses"][0]
