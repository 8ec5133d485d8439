#!/usr/bin/env python3
"""Times convoke beside a peer, and prints the speed-ups. Needs nvcc for NCCL, and mpicc for MPI.

    compare.py nccl /path/to/libnccl.so.2 --ranks 4 --calls broadcast,all_to_all --type bf16
    compare.py nccl /path/to/libnccl.so.2 --ranks 4 --pcie
    compare.py nccl /path/to/libnccl.so.2 --ranks 8 --hosts 2
    compare.py mpi --ranks 2 --test-hosts --json results

With --json, each library and call gets a file that `convoke plot` draws.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import geometric_mean

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent

# Microseconds, by call and size.
Times = dict[tuple[str, int], float]


def main() -> None:
    options = parse()
    with tempfile.TemporaryDirectory() as folder:
        series = options.measure(options, Path(folder) / "timer")
    report(series)
    if options.json:
        save(series, options.json, options.ranks)


def parse() -> argparse.Namespace:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("--library", type=existing, default=str(ROOT / "target/release/libconvoke.so"))
    common.add_argument("--ranks", type=int, default=2)
    common.add_argument("--sizes", type=int, nargs="+", metavar="BYTES", help="of the largest buffer")
    common.add_argument("--json", type=Path, metavar="FOLDER")

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    peers = parser.add_subparsers(required=True, metavar="nccl|mpi")
    nccl = peers.add_parser("nccl", parents=[common], help="threads on NVIDIA GPUs, which they may share")
    nccl.add_argument("peer", type=existing, help="NCCL's library")
    nccl.add_argument("--calls", default="all_reduce,all_gather,reduce_scatter")
    nccl.add_argument("--type", choices=["f32", "bf16", "f16"], default="f32")
    nccl.add_argument("--offset", type=int, default=0, help="elements by which buffers are misaligned")
    nccl.add_argument("--in-place", action="store_true")
    nccl.add_argument("--blocks", type=int, help="for each rank; 128 in all unless given")
    nccl.add_argument("--pcie", action="store_true", help="no peer access: all bytes go through host memory")
    nccl.add_argument("--hosts", type=int, default=1, help="that the ranks pose as, to talk over TCP")
    nccl.add_argument("--pause-ms", type=int, help="time single calls, each after that long a silence")
    nccl.add_argument("--group", type=int, default=0, metavar="CALLS", help="time groups of that many calls")
    nccl.add_argument("--launched", action="store_true", help="time calls one by one, not from a graph")
    nccl.add_argument("--compress", action="store_true", help="add convoke in int8, and leave NCCL out")
    nccl.set_defaults(measure=beside_nccl)
    mpi = peers.add_parser("mpi", parents=[common], help="processes on host memory")
    mpi.add_argument("--test-hosts", action="store_true", help="each rank in a network namespace")
    mpi.set_defaults(measure=beside_mpi)
    return parser.parse_args()


def existing(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"there is no file {text}")
    return Path(text).resolve()


def beside_nccl(options: argparse.Namespace, timer: Path) -> dict[str, Times]:
    run(["nvcc", "-O2", "-std=c++20", "-arch=native", HERE / "gpu_timing.cu", "-o", timer, "-ldl"])
    is_slow = options.pcie or options.hosts > 1
    usual_sizes = [1 << bits for bits in range(10, 28 if is_slow else 30, 2)]
    sizes = ",".join(map(str, options.sizes or usual_sizes))
    words = [f"{name}={getattr(options, name)}" for name in ("ranks", "calls", "type", "offset", "group")]
    words += [f"sizes={sizes}", f"in_place={options.in_place:d}", f"peer_access={not options.pcie:d}"]
    words += [f"hosts={options.hosts}", f"pause_ms={'' if options.pause_ms is None else options.pause_ms}"]
    blocks = str(options.blocks or 128 // options.ranks)
    # All but the first let NCCL's ranks share a GPU.
    shared = {"NCCL_MAX_CTAS": blocks, "NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_NVLS_ENABLE": "0"}
    shared |= {"NCCL_RUNTIME_CONNECT": "0", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}

    def measure(library: Path, *more: str, **variables: str) -> Times:
        return column(run([timer, library, *words, *more], shared | variables), 0 if options.launched else 1)

    ours = {"convoke": measure(options.library)}
    if options.compress:
        return {"convoke in int8": measure(options.library, "compress=1")} | ours
    if not is_slow:
        ours["convoke on slots"] = measure(options.library, CONVOKE_ZERO_COPY="0")
    # No setting is NCCL's best at every size. These are the ones that its users try.
    if options.hosts > 1:
        tunings = [{"NCCL_SOCKET_NTHREADS": "2", "NCCL_NSOCKS_PERTHREAD": "2"}]
    elif options.pcie:
        tunings = [{"NCCL_MAX_CTAS": "2"}, {"NCCL_MAX_CTAS": "4"}]
    else:
        tunings = [{"NCCL_MIN_CTAS": blocks}]
    runs = [measure(options.peer, **tuning) for tuning in [{}, *tunings]]
    return ours | {"NCCL": {case: min(times[case] for times in runs) for case in runs[0]}}


def beside_mpi(options: argparse.Namespace, timer: Path) -> dict[str, Times]:
    run(["mpicc", "-O2", HERE / "host_timing.c", "-o", timer, "-ldl"])
    variables = {"CONVOKE_DEVICE": "host", "NCCL_SOCKET_IFNAME": "lo"}
    launcher: list[str | Path] = [
        "mpirun",
        "--allow-run-as-root",
        "--oversubscribe",
        "-np",
        str(options.ranks),
    ]
    if options.test_hosts:
        # Under BBR, which convoke avoids, MPI alone would be held back.
        with_reno = 'echo reno > /proc/sys/net/ipv4/tcp_congestion_control && exec "$0" "$@"'
        launcher = [ROOT / "scripts/on-test-hosts", str(options.ranks), "sh", "-c", with_reno]
    sizes = map(str, options.sizes or [1 << bits for bits in range(6, 27, 2)])
    output = run([*launcher, timer, options.library, *sizes], variables)
    return {"convoke": column(output, 0), "MPI": column(output, 1)}


def run(command: Sequence[str | Path], variables: Mapping[str, str] | None = None) -> str:
    try:
        environment = {**os.environ, **(variables or {})}
        return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"compare.py: {error}")


def column(output: str, index: int) -> Times:
    rows = [line.split() for line in output.splitlines() if not line.startswith("#")]
    return {(call, int(size)): float(times[index]) for call, size, *times in rows}


def report(series: dict[str, Times]) -> None:
    """The last series is the peer's."""
    *ours, (peer_name, peer) = series.items()
    print(f"{'call':15}{'bytes':>10}{peer_name + ', us':>12}" + "".join(f"{name:>22}" for name, _ in ours))
    for case, time in peer.items():
        cells = "".join(f"{times[case]:14.2f} {time / times[case]:6.2f}x" for _, times in ours)
        print(f"{case[0]:15}{case[1]:10}{time:12.2f}{cells}")
    for name, times in ours:
        ratios = [time / times[case] for case, time in peer.items()]
        print(f"{name}: geometric mean {geometric_mean(ratios):.2f}, worst {min(ratios):.2f}")


def save(series: dict[str, Times], folder: Path, ranks: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for label, times in series.items():
        for call in {call for call, _ in times}:
            # Bus bandwidth, as the perf programs have it.
            factor = {"all_reduce": 2 * (ranks - 1) / ranks, "broadcast": 1, "send_receive": 1}
            share = factor.get(call, (ranks - 1) / ranks)
            results = [
                {"bytes": size, "out_of_place": {"time_us": time, "busbw_gb_s": share * size / time / 1e3}}
                for (name, size), time in times.items()
                if name == call
            ]
            record = {"format": 1, "label": label, "collective": call, "results": results}
            (folder / f"{call}-{label.replace(' ', '-')}.json").write_text(json.dumps(record))


if __name__ == "__main__":
    main()
