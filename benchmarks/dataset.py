"""The dataset checks beside the same checks in pandas, on text rows with planted faults.

    python benchmarks/dataset.py [--rows N]                 time and peak memory of both, and that they agree
    python benchmarks/dataset.py --rows N --memory MIB      ours alone, in a process that may not take more

Each runs as a whole process, imports included. Linux only.
"""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from mlflow_doctor.core.evidence.data import Data

Counts = dict[str, int]


def write(path: Path, rows: int) -> None:
    chance = random.Random(0)
    words = ["".join(chance.choices("abcdefghijklmnopqrstuvwxyz", k=chance.randint(2, 9))) for _ in range(20_000)]
    text, label = "", ""
    with path.open("w") as file:
        file.write("id,text,label\n")
        for row in range(rows):
            luck = chance.random() if row else 1.0
            if luck >= 0.035:
                text = " ".join(chance.choices(words, k=12)).capitalize() if luck > 0.04 else ""
                label = chance.choices(["positive", "negative", "neutral"], [80, 18, 2])[0]
            elif luck >= 0.03:
                label = "neutral"
            elif luck >= 0.02:
                text = text.upper().replace(" ", "  ", 1)
            file.write(f"{row},{text},{label}\n")


def with_doctor(path: str, memory: int | None) -> Counts:
    from mlflow_doctor import preflight

    if memory:
        resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    run = preflight(path).run
    assert run is not None
    found = run.evidence[Data].datasets[0]
    return {
        "exact": found.duplicates.exact,
        "near": found.duplicates.near,
        "missing": sum(gap.count for gap in found.missing.values()),
        "conflicts": found.conflicts.inputs,
        "smallest class": found.classes[-1].count,
    }


def with_pandas(path: str) -> Counts:
    import pandas as pd

    frame = pd.read_csv(path).drop(columns="id")
    plain = pd.DataFrame(
        {name: frame[name].fillna("").str.lower().str.replace(r"\s+", " ", regex=True).str.strip() for name in frame}
    )
    exact = int(frame.duplicated().sum())
    return {
        "exact": exact,
        "near": int(plain.duplicated().sum()) - exact,
        "missing": int((plain == "").sum().sum()),
        "conflicts": int((plain[plain["text"] != ""].groupby("text", sort=False)["label"].nunique() > 1).sum()),
        "smallest class": int(plain["label"].value_counts().min()),
    }


def measure(tool: str, path: Path, memory: int | None = None) -> tuple[float, float, Counts]:
    """Seconds, peak MiB and the counts."""
    command = [sys.executable, __file__, "--child", tool, str(path), *(["--memory", str(memory)] if memory else [])]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        assert child.stdout is not None
        printed = child.stdout.read()
        usage = os.wait4(child.pid, 0)[2]
    if not printed:
        sys.exit(f"{tool} failed.")
    seconds, megabytes, counts = time.perf_counter() - start, usage.ru_maxrss / 1024, json.loads(printed)
    print(f"{tool:8} {seconds:6.1f} s ({usage.ru_utime + usage.ru_stime:.1f} s of CPU) {megabytes:6.0f} MiB  {counts}")
    return seconds, megabytes, counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--memory", type=int, metavar="MIB")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        tool, file = options.child
        memory = options.memory and options.memory << 20
        print(json.dumps(with_pandas(file) if tool == "pandas" else with_doctor(file, memory)))
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.csv")
        write(path, options.rows)
        print(f"{options.rows:,} rows, {path.stat().st_size >> 20:,} MiB")
        ours = measure("doctor", path, options.memory)
        if not options.memory:
            theirs = measure("pandas", path)
            print(f"{theirs[0] / ours[0]:.1f} times as fast, in {ours[1] / theirs[1]:.2f} of the memory")
            if ours[2] != theirs[2]:
                sys.exit("The counts differ.")


if __name__ == "__main__":
    main()
