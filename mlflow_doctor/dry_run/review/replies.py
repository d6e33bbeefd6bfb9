"""Reads a reviewer's reply, which is untrusted text, and keeps only what refers to the listing."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from mlflow_doctor.core.evidence.review import Review, Suspicion
from mlflow_doctor.core.secrets import without_secrets
from mlflow_doctor.dry_run.review.listing import Listing
from mlflow_doctor.dry_run.review.reviewers import ReviewerFailed

_LONGEST_REPLY = 1 << 20
_MOST_FINDINGS = 20
_LONGEST_TEXT = 600
_LONGEST_FIX = 4000
_CONFIDENCES = ("high", "medium", "low")
_OPENING = re.compile(r'\{\s*"')


def read_reply(reply: str, reviewer: str, listing: Listing) -> Review:
    """Raise ReviewerFailed if the reply holds no list of findings."""
    answers = list(_answers(reply.replace(listing.text, "")[-_LONGEST_REPLY:]))
    if not answers:
        beginning = " ".join(without_secrets(reply[:_LONGEST_TEXT]).split())[:200]
        raise ReviewerFailed(
            f'The reviewer {reviewer} answered with no JSON that has "findings": {beginning or "nothing"}'
        )

    review = Review(reviewer, listed_lines=len(listing.statements))
    by_place: dict[tuple[str, int], Suspicion] = {}
    for finding in answers[-1]:  # A model may think aloud, so its last answer counts.
        suspicion = _suspicion(finding, listing)
        if suspicion is None:
            review.dropped += 1
        else:
            by_place.setdefault((suspicion.file, suspicion.line), suspicion)
    review.suspicions = sorted(by_place.values(), key=lambda each: _CONFIDENCES.index(each.confidence))[:_MOST_FINDINGS]
    return review


def _answers(text: str) -> Iterator[list[Any]]:
    """Yield each list of findings. A program may have wrapped the model's text in JSON of its own."""
    decoder = json.JSONDecoder(strict=False)
    position = 0
    while opening := _OPENING.search(text, position):
        try:
            value, position = decoder.raw_decode(text, opening.start())
        except (ValueError, RecursionError):
            position = opening.end()
        else:
            yield from _answers_in(value)


def _answers_in(value: object) -> Iterator[list[Any]]:
    if isinstance(value, dict) and isinstance(value.get("findings"), list):
        yield value["findings"]
    elif isinstance(value, dict):
        for part in value.values():
            yield from _answers_in(part)
    elif isinstance(value, list):
        for part in value:
            yield from _answers_in(part)
    elif isinstance(value, str) and "findings" in value:
        yield from _answers(value)


def _suspicion(finding: object, listing: Listing) -> Suspicion | None:
    if not isinstance(finding, dict):
        return None
    file = _text(finding, "file").removeprefix("./")
    line = str(finding.get("line"))
    if not line.isdecimal() or len(line) >= 10:
        return None
    listed = listing.statements.get((file, int(line)))
    if listed is None:
        return None
    code = _text(finding, "code", _LONGEST_FIX).partition("#>")[0].strip()
    quotes_the_statement = bool(code) and squeezed(code) in squeezed("".join(listed.lines))
    if not quotes_the_statement or not _text(finding, "problem"):
        return None

    confidence: Any = _text(finding, "confidence").lower()
    return Suspicion(
        file=file,
        line=int(line),
        code=code,
        problem=" ".join(_text(finding, "problem").split()),
        why=" ".join(_text(finding, "why").split()),
        fix=_fix_in(finding),
        confidence=confidence if confidence in _CONFIDENCES else "low",
    )


def _text(finding: dict[str, Any], name: str, longest: int = _LONGEST_TEXT) -> str:
    value = finding.get(name)
    if not isinstance(value, str):
        return ""
    return value.strip()[:longest]


def _fix_in(finding: dict[str, Any]) -> str:
    """Keep the fix's indentation, and take none that would have to be cut."""
    fix = finding.get("fix")
    if not isinstance(fix, str) or len(fix) > _LONGEST_FIX:
        return ""
    return fix.strip("\n").rstrip()


def squeezed(code: str) -> str:
    return "".join(code.split())
