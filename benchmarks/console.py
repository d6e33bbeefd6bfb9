"""How quickly `mlflow-doctor analyze` reads a long console log, and in how much memory.

    python -m benchmarks.console [LAYOUT...] [--megabytes 100 500]

Each figure is that of one whole process, start-up and judging included.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.collect.logs.layouts import LAYOUTS, Step


def write(path: Path, layout: str, megabytes: int) -> None:
    chance, number = random.Random(0), 0
    with path.open("w") as file:
        while file.tell() < megabytes * 1e6:
            losses = [(0.5 + 3 / (1 + (number + n) / 5000)) * chance.uniform(0.97, 1.03) for n in range(1000)]
            file.writelines(LAYOUTS[layout][0](Step(number + n, round(loss, 4))) for n, loss in enumerate(losses, 1))
            number += len(losses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layouts", nargs="*", default=["megatron", "torchtitan", "nanogpt"])
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 500])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "train.log")
        for layout in options.layouts:
            for megabytes in options.megabytes:
                write(path, layout, megabytes)
                start = time.perf_counter()
                process = subprocess.Popen(
                    [sys.executable, "-m", "mlflow_doctor", "analyze", path], stdout=subprocess.DEVNULL
                )
                _, status, usage = os.wait4(process.pid, 0)
                seconds = time.perf_counter() - start
                if os.waitstatus_to_exitcode(status) > 1:
                    sys.exit(f"The log in the layout {layout} was refused.")
                print(
                    f"{layout:12} {megabytes:4} MB  {megabytes / seconds:3.0f} MB/s  {usage.ru_maxrss >> 10:4} MiB",
                    flush=True,
                )


if __name__ == "__main__":
    main()
