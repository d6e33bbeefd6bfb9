"""What isolation adds to a script that lies beside 100,000 files and 50 GB: `python benchmarks/isolation.py`."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from mlflow_doctor.dry_run.isolation.session import isolate, working_ways

ROUNDS = 5
SCRIPTS = {
    "50 steps, with torch and a checkpoint": """
import os, torch
names = os.listdir("data/0")
model = torch.nn.Linear(4, 2)
optimizer = torch.optim.Adam(model.parameters())
for step in range(50):
    open(f"data/0/{names[step]}", "rb").read()
    open("data/large.bin", "rb").read(1 << 20)
    model(torch.randn(8, 4)).sum().backward()
    optimizer.step()
torch.save(model.state_dict(), "last.pt")
""",
    "listing all the files": "import os; list(os.walk('data'))",
    "opening all the files": """
import os
for folder, _, names in os.walk("data"):
    for name in names:
        open(f"{folder}/{name}", "rb").close()
""",
}


def make_project(folder: Path) -> None:
    for number in range(100):
        (folder / "data" / str(number)).mkdir(parents=True)
        for name in range(1000):
            (folder / "data" / str(number) / f"{name}.jpg").write_bytes(b"image")
    with (folder / "data" / "large.bin").open("wb") as file:
        file.truncate(50 << 30)


def seconds_alone(source: str) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", source], check=True)
    return time.perf_counter() - began


def seconds_isolated(source: str, way: str) -> float:
    """Time all that a check does to isolate: the trial of the way, the run, and the removal of what was written."""
    began = time.perf_counter()
    with isolate(next(working_ways(way))) as isolation:
        output = isolation.mailbox / "output"
        with isolation.run([sys.executable, "-c", source], os.environ, output) as process:
            while process.poll() is None:
                time.sleep(0.01)
            assert process.poll() == 0, output.read_text()
    return time.perf_counter() - began


def main() -> None:
    ways = list(working_ways())
    with tempfile.TemporaryDirectory() as folder:
        make_project(Path(folder))
        os.chdir(folder)
        for name, source in SCRIPTS.items():
            seconds: dict[str, list[float]] = {way: [] for way in ["alone", *ways]}
            for _ in range(ROUNDS):
                seconds["alone"].append(seconds_alone(source))
                for way in ways:
                    seconds[way].append(seconds_isolated(source, way))
            alone = statistics.median(seconds["alone"])
            print(f"{name}: {alone:.2f} s alone")
            for way in ways:
                isolated = statistics.median(seconds[way])
                print(f"  {way}: +{isolated - alone:.2f} s, {isolated / alone:.2f} times")


if __name__ == "__main__":
    main()
