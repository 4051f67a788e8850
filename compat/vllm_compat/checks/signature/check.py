"""Does a client's source fit a release's? Both are read, and neither is run."""

import functools
import os
from collections.abc import Iterator
from pathlib import Path

from vllm_compat.checks.base import IGNORED_FIELD, UNREAD_VARIABLE, Check, Code
from vllm_compat.checks.context import Context
from vllm_compat.core.results import Outcome
from vllm_compat.matrix.axes import Axes
from vllm_compat.matrix.cells import Cell, Needs
from .checker import Checker
from .confirm import confirm_errors


class SignatureCheck(Check):
    name = "signature"
    needs = Needs.SOURCES
    codes = (
        Code("signature.import", "the release lacks a module or name that the client imports"),
        Code("signature.call", "a call does not fit the release's signature"),
        Code(
            "signature.attribute", "the release's object lacks an attribute that the client reads"
        ),
        Code("signature.override", "a caller does not fit an override"),
        UNREAD_VARIABLE,
        IGNORED_FIELD,
    )

    def cells(self, axes: Axes) -> Iterator[Cell]:
        for client in axes.clients:
            runnable = axes.runnable_clients.get(client)
            if not (runnable and runnable.is_route):
                for request in axes.releases_for(client):
                    yield Cell(self.name, request, client=client)

    def prepare(self, cells: list[Cell], context: Context) -> None:
        checker_of(context).prepare(cells)

    def run(self, cell: Cell, context: Context) -> Outcome:
        outcome = checker_of(context).run(cell)
        if cell.client and cell.client.folder:
            outcome.details["root"] = root_of(cell.client.folder)
        if not context.settings.confirm or outcome.status != "fail":
            return outcome
        environment = functools.partial(context.environment, cell.environment)
        settled = context.once("confirmed findings", set[str])
        return confirm_errors(outcome, environment, context.settings.timeout, settled)


def root_of(folder: Path) -> str:
    """Return the folder's path from the working folder, with forward slashes on any system."""
    try:
        path = os.path.relpath(folder)
    except ValueError:  # It lies on another drive.
        path = str(folder)
    return path.replace(os.sep, "/")


def checker_of(context: Context) -> Checker:
    return context.once("signature checker", lambda: Checker(context.settings))
