"""What a command may do in isolation, and what is left afterwards."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest

from mlflow_doctor.dry_run.isolation.ptrace.numbers import ARM64, X86_64
from mlflow_doctor.dry_run.isolation.sandbox import Sandbox, sandboxed
from mlflow_doctor.dry_run.isolation.session import isolate, working_ways
from mlflow_doctor.dry_run.trouble import Trouble
from tests.dry_run.isolation import machines
from tests.support import cli, eventually


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """The working folder, with a home and a temporary folder of its own beside it."""
    for name in ("project", "home", "tmp"):
        (tmp_path / name).mkdir()
    for variable in [name for name in os.environ if name.endswith(("_HOME", "_CACHE"))]:
        monkeypatch.delenv(variable)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr("tempfile.tempdir", None)
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


def run_isolated(*sources, **options):
    """Run each source in one isolation, by the best way, and return what they printed."""
    printed = ""
    with isolate(next(working_ways()), **options) as isolation:
        output = isolation.mailbox / "output"
        for source in sources:
            with isolation.run([sys.executable, "-c", textwrap.dedent(source)], os.environ, output) as process:
                eventually(lambda: process.poll() is not None)
                assert process.poll() == 0, output.read_text()
            printed += output.read_text()
    return printed


def test_the_best_way_is_chosen(on_machine):
    assert on_machine(lambda: next(working_ways())) == on_machine.way


def test_where_nothing_can_isolate_the_script_is_not_started(project):
    command = ["--", sys.executable, "-c", "open('written', 'w')"]
    refused = machines.on(machines.locked_down, cli, "check", *command)
    assert refused.exit_code == 2 and "--in-place runs it for real" in refused.stderr
    assert not (project / "written").exists()

    machines.on(machines.locked_down, cli, "check", "--in-place", *command)
    assert (project / "written").exists()


def test_a_system_with_no_way_to_isolate_gets_a_sentence(monkeypatch):
    monkeypatch.setattr("mlflow_doctor.dry_run.isolation.session.ways_of_this_system", list)
    done = cli("check", "--", sys.executable, "-c", "pass")
    assert done.exit_code == 2 and done.stderr.count("\n") == 1 and "--in-place" in done.stderr


def test_a_later_command_finds_what_an_earlier_one_did(on_machine, project):
    (project / "old").write_text("old")
    first = "import os; os.rename('old', 'moved'); open('new', 'w').write('new')"
    second = "import os; print(sorted(os.listdir()), open('moved').read(), open('new').read())"
    assert on_machine(run_isolated, first, second) == "['moved', 'new'] old new\n"
    assert os.listdir(project) == ["old"]


def test_only_download_caches_and_what_was_allowed_are_really_written(on_machine, tmp_path):
    source = """
        import os, pathlib, shutil, tempfile
        home = pathlib.Path.home()
        download = tempfile.mkstemp()[1]
        shutil.move(download, home / ".cache/huggingface/hub/model")
        for path in (home / ".cache/huggingface/token", home / ".bashrc", pathlib.Path("data/train.csv")):
            path.write_text("new")
    """
    on_machine(lambda: run_isolated(source, writable=[Path("data")]))
    files = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()}
    assert files == {"home/.cache/huggingface/hub/model", "project/data/train.csv"}
    assert os.listdir(tmp_path / "home") == [".cache"] and not os.listdir(tmp_path / "tmp")


def test_a_run_that_ends_leaves_the_caches_to_one_that_goes_on(tmp_path):
    way = next(working_ways())
    first = contextlib.ExitStack()
    first.enter_context(isolate(way))
    download = tmp_path / "home/.cache/huggingface/hub/model"
    with isolate(way) as second:
        first.close()
        with second.run(["touch", str(download)], os.environ, second.mailbox / "output") as process:
            eventually(lambda: process.poll() is not None)
    assert download.exists()


def test_a_cache_that_is_set_to_the_project_does_not_open_it(on_machine, project, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", ".")
    on_machine(run_isolated, "open('written', 'w')")
    assert not os.listdir(project)


def test_the_real_root_is_reached_only_when_it_was_given(on_machine, project):
    source = "import os; open('private', 'w'); open('/.real-root' + os.path.abspath('real'), 'w')"
    on_machine(lambda: run_isolated(source, has_real_root=True))
    assert os.listdir(project) == ["real"]
    assert on_machine(run_isolated, "import os; print(os.path.exists('/.real-root'))") == "False\n"


def test_processes_share_memory_and_talk_through_sockets(on_machine, project):
    source = """
        import multiprocessing, socket, sqlite3, tempfile
        from multiprocessing.shared_memory import SharedMemory

        socket.socket(socket.AF_UNIX).connect("SERVICE")
        memory = SharedMemory("NAME", create=True, size=8)
        def fill(names):
            other = SharedMemory(names.pop())
            other.buf[0] = 7
        with multiprocessing.Manager() as manager:
            names = manager.list([memory.name])
            worker = multiprocessing.get_context("fork").Process(target=fill, args=[names])
            worker.start()
            worker.join()
        with tempfile.TemporaryFile() as file:
            file.write(b"x")
        database = sqlite3.connect("new.db")
        database.executescript("pragma journal_mode=wal; create table t(x); insert into t values (1)")
        with open("/dev/stdout", "a") as out:
            print(memory.buf[0], sqlite3.connect("new.db").execute("select x from t").fetchall(), file=out)
        open("/dev/shm/NAME-left", "w")
    """
    name = f"doctor-test-{os.getpid()}"
    with socket.socket(socket.AF_UNIX) as service, pytest.MonkeyPatch.context() as patch:
        patch.delenv("TMPDIR")  # A socket's path must be short.
        path = f"/tmp/{name}"
        service.bind(path)
        service.listen()
        try:
            printed = on_machine(run_isolated, source.replace("SERVICE", path).replace("NAME", name))
        finally:
            os.unlink(path)
    assert "7 [(1,)]\n" in printed
    assert not list(Path("/dev/shm").glob(f"{name}*")) and not os.listdir(project)


def test_a_large_folder_is_listed_whole_while_it_is_emptied(on_machine, project):
    for number in range(1500):
        (project / f"{number:0100}").touch()
    source = """
        import os
        open("new", "w")
        count = 0
        for entry in os.scandir():
            os.unlink(entry)
            count += 1
        print(count, os.listdir())
    """
    assert on_machine(run_isolated, source) == "1501 []\n"
    assert len(os.listdir(project)) == 1500


def test_no_data_is_copied_to_read_move_or_replace_a_file(project):
    """An overlay in a user namespace does copy a file to move it, which is why this is asked of ptrace alone."""
    (project / "data").mkdir()
    for name in ("data/set", "checkpoint"):
        (project / name).write_bytes(os.urandom(1 << 20))
    source = "import os; os.rename('data', 'moved'); open('moved/set', 'rb').read(); open('checkpoint', 'wb')"
    with isolate("ptrace") as isolation:
        with isolation.run([sys.executable, "-c", source], os.environ, isolation.mailbox / "output") as process:
            eventually(lambda: process.poll() is not None)
            assert process.poll() == 0
        assert sum(path.lstat().st_size for path in isolation.mailbox.parent.rglob("*") if path.is_file()) < 1 << 16


def test_an_overlay_that_refuses_gives_way_to_ptrace(project):
    machines.require(machines.unprivileged, "overlay")
    (project / "out").mkdir()
    command = ["--", sys.executable, "-c", "import os; os.rename('out', 'out.old')"]

    alone = machines.on(machines.unprivileged, cli, "check", "--isolation", "overlay", *command)
    assert "refused a write to out. --allow-write out lets it through" in alone.stderr
    assert "exited with status 0" in machines.on(machines.unprivileged, cli, "check", *command).stderr


def test_nothing_is_left_when_we_are_killed(on_machine, project, tmp_path):
    (project / "results").write_text("three days")
    source = """
        import os, subprocess, time
        open("results", "w").write("gone")
        daemon = subprocess.run("setsid sleep 600 >/dev/null & echo $!", shell=True, stdout=subprocess.PIPE, text=True)
        open("pids/partial", "w").write(f"{os.getpid()} {daemon.stdout}")
        os.rename("pids/partial", "pids/all")
        time.sleep(600)
    """
    line = [sys.executable, "-m", "mlflow_doctor", "check", "--allow-write", "pids", "--"]
    command = [*line, sys.executable, "-c", textwrap.dedent(source)]
    check = on_machine(lambda: subprocess.Popen(command, start_new_session=True))
    eventually((project / "pids/all").exists)
    pids = list(map(int, (project / "pids/all").read_text().split()))

    os.killpg(check.pid, signal.SIGKILL)
    check.wait()

    eventually(lambda: not any(map(psutil.pid_exists, pids)) and not os.listdir(tmp_path / "tmp"))
    eventually(lambda: not os.listdir(tmp_path / "home"))
    assert (project / "results").read_text() == "three days"


def test_a_paused_process_stays_paused_and_a_signal_arrives(on_machine):
    source = """
        import os, signal, subprocess, time
        child = subprocess.Popen(["sleep", "0.1"])
        child.send_signal(signal.SIGSTOP)
        time.sleep(0.3)
        print(child.poll())
        child.terminate()
        child.send_signal(signal.SIGCONT)
        print(child.wait())
    """
    assert on_machine(run_isolated, source) == "None\n-15\n"


@pytest.mark.parametrize(
    ("architecture", "header"),
    [(X86_64, "/usr/include/x86_64-linux-gnu/asm/unistd_64.h"), (ARM64, "/usr/include/asm-generic/unistd.h")],
)
def test_the_numbers_of_the_calls_are_the_kernels(architecture, header):
    if not os.path.exists(header):
        pytest.skip("the kernel's headers are not installed")
    defined = dict(re.findall(r"^#define __NR(?:3264)?_(\w+)\s+(\d+)$", Path(header).read_text(), re.MULTILINE))
    defined.setdefault("newfstatat", defined.get("fstatat"))
    assert {name: int(defined[name]) for name in architecture.numbers} == architecture.numbers


def test_the_sandbox_of_macos_is_given_paths_as_parameters_and_its_refusal_is_recognised():
    command = sandboxed(["python", "train.py"], ['/Users/me/a "b"'])
    assert command[:3] == ["sandbox-exec", "-D", 'WRITABLE_0=/Users/me/a "b"'] and command[-2:] == [
        "python",
        "train.py",
    ]
    assert "(deny file-write*)" in command[4] and "Users" not in command[4]
    crash = Trouble("", "PermissionError: [Errno 1] Operation not permitted: '/Volumes/runs/last.pt'", has_crashed=True)
    assert crash.refused_path(Sandbox.refusals) == "/Volumes/runs/last.pt"
