"""Sends the prompt to the reviewer that the user named. Nothing else in the product sends code anywhere."""

from __future__ import annotations

import contextlib
import os
import shlex
import subprocess
from dataclasses import dataclass
from importlib.resources import files
from typing import Any, Protocol

import psutil

from mlflow_doctor.core.errors import DoctorError, InputError, describe
from mlflow_doctor.core.text import duration

_LONGEST_COMPLAINT = 300


class ReviewerFailed(DoctorError):
    """The reviewer gave no usable answer, so nothing is known about the code."""


class Reviewer(Protocol):
    """Something that answers a prompt."""

    @property
    def name(self) -> str: ...

    @property
    def destination(self) -> str:
        """Where the prompt goes, for the line that is printed before it does."""

    def ask(self, prompt: str, seconds: float) -> str: ...


def prompt_for(listing: str) -> str:
    return files(__package__).joinpath("prompt.md").read_text(encoding="utf-8") + listing


@dataclass
class Program:
    """Any program that reads the prompt on its standard input, such as a coding agent."""

    command: list[str]

    @property
    def name(self) -> str:
        return next(word for word in self.command if "=" not in word and word != "env").rpartition("/")[2]

    @property
    def destination(self) -> str:
        return f"the program `{shlex.join(self.command)}`"

    def ask(self, prompt: str, seconds: float) -> str:
        pipe = subprocess.PIPE
        try:
            process = psutil.Popen(
                self.command, stdin=pipe, stdout=pipe, stderr=pipe, encoding="utf-8", errors="replace"
            )
        except OSError as error:
            raise ReviewerFailed(f"The reviewer {self.name} cannot be started: {error.strerror}.") from error
        try:
            reply, complaint = process.communicate(prompt, timeout=seconds)
        except subprocess.TimeoutExpired:
            raise ReviewerFailed(_too_slow(self.name, seconds)) from None
        finally:
            _kill_with_children(process)
        if process.returncode:
            last_words = " ".join((complaint or reply).split())[-_LONGEST_COMPLAINT:]
            raise ReviewerFailed(
                f"The reviewer {self.name} exited with status {process.returncode}. {last_words}".strip()
            )
        return str(reply)


class Model:
    """A model behind OpenAI's protocol, which hosted models and local servers alike speak."""

    def __init__(self, name: str, url: str | None) -> None:
        try:
            import openai
        except ImportError as error:
            raise InputError("--model needs a client library: pip install 'mlflow-doctor[review]'.") from error
        self.name = name
        self._openai: Any = openai
        try:
            # A local server needs no key, but the client insists on one.
            self._client = openai.OpenAI(base_url=url, api_key=_key_for(url))
        except openai.OpenAIError as error:
            raise InputError("--model needs OPENAI_API_KEY, or --model-url for a server of your own.") from error

    @property
    def destination(self) -> str:
        return f"the model {self.name} at {self._client.base_url.host}"

    def ask(self, prompt: str, seconds: float) -> str:
        messages: Any = [{"role": "user", "content": prompt}]
        try:
            answer = self._client.with_options(max_retries=1).chat.completions.create(
                model=self.name, messages=messages, timeout=seconds
            )
            choice = answer.choices[0]
        except self._openai.APITimeoutError:
            raise ReviewerFailed(_too_slow(self.name, seconds)) from None
        except self._openai.BadRequestError as error:
            hint = "If the listing is too long for it, lower --max-lines."
            raise ReviewerFailed(f"The model {self.name} refused the prompt: {describe(error)} {hint}") from error
        except (self._openai.OpenAIError, AttributeError, IndexError, TypeError, ValueError) as error:
            raise ReviewerFailed(f"The model {self.name} gave no answer: {describe(error)}") from error
        if choice.finish_reason == "length":
            raise ReviewerFailed(f"The answer of {self.name} was cut off at its limit. Lower --max-lines.")
        return str(choice.message.content or "")


def _key_for(url: str | None) -> str | None:
    """Return None to have the client read OPENAI_API_KEY."""
    has_own_server = url or os.environ.get("OPENAI_BASE_URL")
    if has_own_server and not os.environ.get("OPENAI_API_KEY"):
        return "none"
    return None


def _too_slow(name: str, seconds: float) -> str:
    return f"The reviewer {name} did not answer in {duration(seconds)}. --reviewer-timeout gives it longer."


def _kill_with_children(process: psutil.Popen) -> None:
    if process.poll() is None:
        with contextlib.suppress(psutil.Error):
            for each in [*process.children(recursive=True), process]:
                each.kill()
        process.wait()
