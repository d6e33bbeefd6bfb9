"""Runs test code as a script's process would, and sees whether it changed a folder."""

import multiprocessing
import os
import traceback

import mlflow


def in_process(action, *arguments):
    """Return the result of `action` in a forked process, which keeps its patches to itself and imports nothing anew."""
    return started(action, *arguments)()


def started(action, *arguments):
    """Start `action` in a forked process, and return a function that waits for its result."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def run():
        try:
            sender.send((action(*arguments), None))
        except BaseException:
            sender.send((None, traceback.format_exc()))
        os._exit(0)

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    sender.close()

    def result():
        try:
            assert receiver.poll(120), "the process hangs"
            value, failure = receiver.recv()
        finally:
            process.kill()
            process.join()
        assert failure is None, failure
        return value

    return result


def contents(folder):
    """Return every file and folder under `folder`, with each file's bytes. A server's log is left out."""
    return {
        str(path.relative_to(folder)): path.is_file() and path.read_bytes()
        for path in folder.rglob("*")
        if path.name != "server.log"
    }


class Multiplier(mlflow.pyfunc.PythonModel):
    def __init__(self, factor):
        self.factor = factor

    def predict(self, context, model_input, params=None):
        return model_input * self.factor


def log_multiplier(factor, **options):
    return mlflow.pyfunc.log_model("model", python_model=Multiplier(factor), pip_requirements=[], **options)


def factor_of(uri):
    return mlflow.pyfunc.load_model(uri).predict(1)
