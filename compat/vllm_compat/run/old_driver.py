"""Judge cells on the GPU, and on the CPU those of a release that is too new for its driver."""

import contextlib
import dataclasses
from collections.abc import Callable

from vllm_compat.core.settings import Settings
from vllm_compat.matrix.cells import Cell
from vllm_compat.runtime import gpus
from vllm_compat.runtime.environments.storage import Progress
from vllm_compat.runtime.gpu_workers import OLD_DRIVER
from .session import Judged, Session

Report = Callable[[Cell, Judged], None]
# Announces cells, and gives the function that takes their verdicts.
Reporting = Callable[[list[Cell]], contextlib.AbstractContextManager[Report]]
# The whole matrix, planned again with a rehearsal for this card.
PlanFor = Callable[[gpus.Gpu], list[Cell]]


def judge_all(
    cells: list[Cell], settings: Settings, say: Progress, reporting: Reporting, plan_for: PlanFor
) -> None:
    """Report each cell once, and then the rehearsals for those that the driver kept off the GPU."""
    on_cpu = dataclasses.replace(settings, device="cpu", require_gpu=False)
    reasons: dict[str, str] = {}

    def judge(chosen: list[Cell], how: Settings, take: Report) -> None:
        with contextlib.closing(Session(how, say)) as session:
            session.judge_all(chosen, take)

    with reporting(cells) as report:

        def report_or_put_off(cell: Cell, judged: Judged) -> None:
            if judged.result.details.get("blame") == OLD_DRIVER:
                reasons[cell.id] = judged.result.reason
            else:
                report(cell, judged)

        def report_with_note(cell: Cell, judged: Judged) -> None:
            note = f"vLLM {judged.result.vllm} was checked on the CPU. {reasons[cell.id]}"
            details = judged.result.details
            judged.result.details = {**details, "notes": [*details.get("notes", ()), note]}
            report(cell, judged)

        judge(cells, settings, report_or_put_off)
        if not (put_off := [cell for cell in cells if cell.id in reasons]):
            return
        say(f"The GPU's driver is too old for {len(put_off)} of the cells, so they run on the CPU.")
        judge(put_off, on_cpu, report_with_note)
    rehearsals = _rehearsals(put_off, cells, plan_for)
    with reporting(rehearsals) as report:
        judge(rehearsals, on_cpu, report)


def _rehearsals(put_off: list[Cell], judged: list[Cell], plan_for: PlanFor) -> list[Cell]:
    """Return the rehearsals of the models that were put off. The rest may be another shard's."""
    wanted = {(cell.environment, cell.model.name) for cell in put_off if cell.model}
    known, cards = {cell.id for cell in judged}, gpus.find_gpus()
    assert not isinstance(cards, str)
    new = {
        cell.id: cell
        for card in cards
        for cell in plan_for(card)
        if cell.id not in known and cell.model and (cell.environment, cell.model.name) in wanted
    }
    return list(new.values())
