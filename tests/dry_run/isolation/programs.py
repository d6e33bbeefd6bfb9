"""Random programs that change files. As a script, it runs one in each of the numbered folders, and saves what it saw.

python programs.py FOLDER OUTPUT
"""

import errno
import json
import os
import random
import shutil
import stat
import subprocess
import sys
from pathlib import Path

NAMES = ["a", "b", "c"]
OPERATIONS_IN_A_PROGRAM = 60


def make_tree(root, seed):
    rng = random.Random(seed)
    root.mkdir(parents=True)

    def fill(folder, depth):
        for name in NAMES:
            kind = rng.choice(["file", "file", "link", "nothing", *["folder"] * (3 - depth) * 2])
            if kind == "file":
                (folder / name).write_text(f"old {rng.random()}")
            elif kind == "link":
                (folder / name).symlink_to(rng.choice(NAMES))
            elif kind == "folder":
                (folder / name).mkdir()
                fill(folder / name, depth + 1)

    fill(root, 1)


def snapshot(root, with_times=False):
    found = {}
    for folder, folders, files in os.walk(root):
        for name in folders + files:
            path = Path(folder, name)
            status = path.lstat()
            if path.is_symlink():
                state = ["link", os.readlink(path).replace(str(root), "")]
            elif path.is_dir():
                state = ["folder"]
            else:
                state = [path.read_text(), stat.S_IMODE(status.st_mode)]
            if with_times:
                state += [status.st_mode, status.st_mtime_ns, status.st_ctime_ns, status.st_ino, status.st_nlink]
            found[str(path.relative_to(root))] = state
    return found


def write(mode):
    def operation(path, other):
        with open(path, mode) as file:
            file.write(os.path.basename(other))

    return operation


def through_descriptor(path, other):
    folder = os.open(os.path.dirname(path) or ".", os.O_DIRECTORY)
    try:
        file = os.open(os.path.basename(path), os.O_CREAT | os.O_WRONLY | os.O_APPEND, 0o644, dir_fd=folder)
        os.write(file, b"+")
        os.close(file)
        return sorted(os.listdir(folder))
    finally:
        os.close(folder)


def from_inside(path, other):
    home = os.getcwd()
    os.chdir(path)
    try:
        Path("a").touch()
        return [os.path.relpath(os.getcwd(), home), sorted(os.listdir()), sorted(os.listdir(".."))]
    finally:
        os.chdir(home)


def change_mode(path, other):
    if os.path.isfile(path):
        os.chmod(path, 0o700)


def by_program(*command):
    return lambda path, other: subprocess.run([*command, path, other], capture_output=True).returncode


OPERATIONS = {
    "write": write("w"),
    "append": write("a"),
    "update": write("r+"),
    "create": write("x"),
    "read": lambda path, other: Path(path).read_text(),
    "list": lambda path, other: sorted((entry.name, entry.is_dir(), entry.is_symlink()) for entry in os.scandir(path)),
    "truncate": lambda path, other: os.truncate(path, 2),
    "chmod": change_mode,
    "touch": lambda path, other: os.utime(path),
    "mkdir": lambda path, other: os.mkdir(path),
    "makedirs": lambda path, other: os.makedirs(path, exist_ok=True),
    "unlink": lambda path, other: os.unlink(path),
    "rmdir": lambda path, other: os.rmdir(path),
    "rmtree": lambda path, other: shutil.rmtree(path),
    "rename": os.rename,
    "link": os.link,
    "symlink": lambda path, other: os.symlink(os.path.basename(other), path),
    "absolute symlink": lambda path, other: os.symlink(os.path.abspath(other), path),
    "copy": lambda path, other: bool(shutil.copy2(path, other)),
    "through descriptor": through_descriptor,
    "from inside": from_inside,
    "cp": by_program("cp"),
    "mv": by_program("mv"),
    "rm": by_program("rm", "-r"),
}


def run_program(root, seed):
    rng = random.Random(seed)

    def any_path():
        path = "/".join(rng.choices(NAMES, k=rng.choice([1, 2, 2, 3])))
        return rng.choice([path, path, f"{root}/{path}", f"../tree/{path}"])

    os.chdir(root)
    seen = []
    for name in rng.choices([*OPERATIONS, "rename", "rename", "makedirs"], k=OPERATIONS_IN_A_PROGRAM):
        path, other = any_path(), any_path()
        try:
            outcome = OPERATIONS[name](path, other)
        except OSError as error:
            if error.errno == errno.EXDEV:  # This comes from the isolation, and would crash a real script.
                raise
            outcome = errno.errorcode.get(error.errno, "refused")
        seen.append([name, path.replace(str(root), ""), other.replace(str(root), ""), outcome])
    return [*seen, snapshot(root)]


if __name__ == "__main__":
    folders = sorted(Path(sys.argv[1]).iterdir())
    results = {folder.name: run_program(folder / "tree", int(folder.name)) for folder in folders}
    Path(sys.argv[2]).write_text(json.dumps(results))
