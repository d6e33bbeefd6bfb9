"""A scratch store laid over a real one, as an overlay file system lays one folder over another.

The real store is only ever asked for what is listed as a read. Any other call goes to the scratch store, after what it
is about has been copied there. From then on the scratch store answers for that subject.
"""

from __future__ import annotations

import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from mlflow.exceptions import MlflowException
from mlflow.store.entities.paged_list import PagedList

from mlflow_doctor.tracking.scratch.ledger import Ledger, Subject
from mlflow_doctor.tracking.scratch.paging import Results, merged_page
from mlflow_doctor.tracking.scratch.real_store import Store

Arguments = dict[str, Any]
"""The arguments of a call to a store, by name."""

_DEFAULT_PAGE_SIZE = 100


@dataclass(frozen=True)
class Search:
    """How the results of a search method are told apart, and put in the order that `order_by` asks for."""

    subject: Callable[[Any], Subject]
    sort: Callable[[list[Any], Any], list[Any]]


class Overlay(ABC):
    """Stands in for a store of MLflow's. A subclass says what the calls of its kind of store are about."""

    READS: ClassVar[frozenset[str]]
    SEARCHES: ClassVar[Mapping[str, Search]]
    CREATIONS: ClassVar[Mapping[str, Callable[[Any], Subject]]]
    """For each method that creates a subject, how to tell the subject from what the method returns."""

    def __init__(self, scratch: Store, ledger: Ledger, open_real: Callable[[], Store | None]) -> None:
        self._scratch = scratch
        self._ledger = ledger
        self._real = functools.cache(open_real)

    @abstractmethod
    def _subjects(self, arguments: Arguments) -> Iterator[Subject]:
        """Yield what a call with these arguments is about."""

    @abstractmethod
    def _fetch(self, real: Store, subject: Subject) -> Callable[[], None]:
        """Read a subject from the real store, and return the action that puts it in the scratch store."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        method = getattr(self._scratch, name)
        if not inspect.ismethod(method):
            return method
        signature = inspect.signature(method)

        @functools.wraps(method)
        def routed(*args: Any, **kwargs: Any) -> Any:
            arguments = dict(signature.bind(*args, **kwargs).arguments)
            if name in self.SEARCHES:
                return self._search(name, arguments)
            if name in self.READS:
                return self._read(name, arguments, lambda store: getattr(store, name)(*args, **kwargs))
            return self._write(name, arguments, lambda store: method(*args, **kwargs))

        setattr(self, name, routed)
        return routed

    def _read(self, name: str, arguments: Arguments, call: Callable[[Store], Any]) -> Any:
        is_held = any(self._ledger.holds(subject) for subject in self._subjects(arguments))
        if not is_held and self._real() is not None:
            return call(self._real())
        with self._ledger.locked():
            return call(self._scratch)

    def _write(self, name: str, arguments: Arguments, call: Callable[[Store], Any]) -> Any:
        self._prepare(name, arguments)
        with self._ledger.locked():
            result = call(self._scratch)
            if name in self.CREATIONS:
                self._ledger.add_new(self.CREATIONS[name](result))
            return result

    def _prepare(self, name: str, arguments: Arguments) -> None:
        """Give the scratch store all that a write needs."""
        for subject in self._subjects(arguments):
            self._take_over(subject)

    def _take_over(self, subject: Subject) -> None:
        if self._ledger.holds(subject):
            return
        copy = None
        if self._real() is not None:
            copy = self._fetch(self._real(), subject)  # This may be slow, so it is done outside the lock.
        with self._ledger.locked():
            if copy is not None and not self._ledger.holds(subject):
                copy()
            self._ledger.add_copy(subject)

    def _search(self, name: str, arguments: Arguments) -> PagedList:
        search = self.SEARCHES[name]
        real_arguments = self._for_real_search(arguments)
        if real_arguments is None or self._real() is None:
            with self._ledger.locked():
                return PagedList(*page_of(self._scratch, name, arguments, arguments.get("page_token")))

        def fetch_real(token: str | None) -> tuple[list[Any], str | None]:
            return page_of(self._real(), name, real_arguments, token)

        def fetch_scratch(token: str | None) -> tuple[list[Any], str | None]:
            try:
                with self._ledger.locked():
                    return page_of(self._scratch, name, arguments, token)
            except MlflowException:  # The real store accepted the search, and a file store knows fewer filters.
                return [], None

        def is_held(item: object) -> bool:
            return self._ledger.holds(search.subject(item))

        return merged_page(
            stores=[Results(fetch_real, lambda item: not is_held(item)), Results(fetch_scratch, is_held)],
            sort=lambda items: search.sort(items, arguments.get("order_by")),
            size=arguments.get("max_results") or _DEFAULT_PAGE_SIZE,
            token=arguments.get("page_token"),
        )

    def _for_real_search(self, arguments: Arguments) -> Arguments | None:
        """Return the arguments with which to search the real store, or None if it can have no results."""
        return arguments


def page_of(store: Store, method: str, arguments: Arguments, token: str | None) -> tuple[list[Any], str | None]:
    """Return one page of a search, and the token of the next."""
    page = getattr(store, method)(**{**arguments, "page_token": token})
    if isinstance(page, tuple):
        return page
    return page, page.token
