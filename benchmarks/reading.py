"""How long `mlflow-doctor analyze` takes on a small log and on a million rows, beside losslint.

    python benchmarks/reading.py [--rows N] [--losslint PATH]

Each figure is the best wall time of three whole processes. losslint is compared if it is installed.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

HEAVY = ("mlflow", "torch", "pandas", "duckdb")


def records(count: int) -> Iterator[dict[str, float]]:
    chance = random.Random(0)
    for step in range(count):
        loss = (0.5 + 3 * (1 - step / count) ** 4) * chance.lognormvariate(0, 0.03)
        yield {"step": step, "loss": loss, "grad_norm": chance.lognormvariate(0, 0.1), "lr": 3e-4 * (1 - step / count)}


def write(path: Path, count: int) -> Path:
    with path.open("w") as file:
        if path.suffix == ".csv":
            file.write("step,loss,grad_norm,lr\n")
            file.writelines(",".join(map(str, record.values())) + "\n" for record in records(count))
        else:
            file.writelines(json.dumps(record) + "\n" for record in records(count))
    return path


def seconds(command: list[str]) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        done = subprocess.run(command, capture_output=True, text=True)
        times.append(time.perf_counter() - start)
        if done.returncode > 1 or "Traceback" in done.stderr:
            sys.exit(f"{command[0]} failed: {done.stderr}")
    return min(times)


def heavy_imports(command: list[str]) -> list[str]:
    lines = subprocess.run([sys.executable, "-X", "importtime", *command], capture_output=True, text=True).stderr
    return sorted({line.rpartition("|")[2].strip() for line in lines.splitlines()}.intersection(HEAVY))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--losslint", default=shutil.which("losslint"))
    options = parser.parse_args()
    ours = [str(Path(sys.executable).with_name("mlflow-doctor")), "analyze"]
    with tempfile.TemporaryDirectory() as folder:
        for name, count in (("small.csv", 500), ("large.csv", options.rows), ("large.jsonl", options.rows)):
            path = str(write(Path(folder, name), count))
            our_time = seconds([*ours, path])
            line = f"{name:12} {count:>9,} rows  mlflow-doctor {our_time:5.2f} s"
            if options.losslint:
                their_time = seconds([options.losslint, "check", path])
                line += f"  losslint {their_time:5.2f} s  ratio {our_time / their_time:.2f}"
            print(line, flush=True)
        print("heavy imports:", heavy_imports([*ours, str(Path(folder, "small.csv"))]) or "none")


if __name__ == "__main__":
    main()
