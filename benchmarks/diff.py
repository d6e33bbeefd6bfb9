"""What `diff` costs beside `check`, and what its tracing adds to GPT-2's memory: `python benchmarks/diff.py`."""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

LANGUAGE_MODEL = """\
import torch, transformers

torch.manual_seed(0)
model = transformers.GPT2LMHeadModel(transformers.GPT2Config({sizes}))
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
for step in range({steps}):
    tokens = torch.randint(500, (2, 128))
    loss = model(tokens, labels=tokens).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""
TINY = LANGUAGE_MODEL.format(sizes="vocab_size=500, n_embd=128, n_layer=4, n_head=4", steps=1000)
GPT2_SMALL = LANGUAGE_MODEL.format(sizes="", steps=3)
EDITS = {
    "no edit": TINY,
    "an edit that only rounds otherwise": TINY.replace(".loss", ".loss / 3 * 7 / 7 * 3"),
    "an edit of the inputs": TINY.replace("model(tokens,", "model(tokens.flip(1),"),
}
DOCTOR = [sys.executable, "-m", "mlflow_doctor"]
DIFF = [*DOCTOR, "diff", "--baseline", f"{sys.executable} old.py"]
SCRIPT = [sys.executable, "new.py"]


def measure(command: list[str], folder: Path) -> tuple[float, int]:
    """Return the seconds that a command takes, and the most memory that any one of its processes held."""
    began = time.perf_counter()
    process = psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    peak = 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error, OSError):
            peak = max(peak, *map(_peak_of, [process, *process.children(recursive=True)]))
        time.sleep(0.1)
    if process.returncode > 1:
        sys.exit(f"{command} failed")
    return time.perf_counter() - began, peak


def _peak_of(process: psutil.Process) -> int:
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) << 10 for line in lines if line.startswith("VmHWM")), 0)


def compare_times(folder: Path) -> None:
    (folder / "old.py").write_text(TINY)
    for name, source in EDITS.items():
        (folder / "new.py").write_text(source)
        checking, _ = measure([*DOCTOR, "check", "--", *SCRIPT], folder)
        comparing, _ = measure([*DIFF, "--", *SCRIPT], folder)
        print(f"{name}: check {checking:.1f} s, diff {comparing:.1f} s, ratio {comparing / checking:.2f}")


def compare_memory(folder: Path) -> None:
    (folder / "old.py").write_text(GPT2_SMALL)
    (folder / "new.py").write_text(GPT2_SMALL)
    _, alone = measure(SCRIPT, folder)
    _, traced = measure([*DIFF, "--", *SCRIPT], folder)
    print(f"GPT-2 small: alone {alone / 1e9:.2f} GB, traced {traced / 1e9:.2f} GB, ratio {traced / alone:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        compare_times(Path(name))
        compare_memory(Path(name))
