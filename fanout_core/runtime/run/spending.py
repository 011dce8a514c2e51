"""`ctx.spend`: adding to a run's totals. A batch's items share an amount evenly."""

from collections.abc import Mapping

from fanout_core.model import money
from fanout_core.model.errors import InvalidInput, Misuse
from fanout_core.runtime.run.run import Run


def spend(run: Run, given: Mapping[str, object]) -> None:
    try:
        amounts = money.check_amounts(given, "spend")
    except InvalidInput as error:
        raise Misuse(str(error), "spend") from None
    batch, known = run.claim.batch, run.task.spent_names or ()
    with run.scope.timeout.lock:
        if len({*amounts, *known, *(run.claim.spent or ())}) > max(money.MAX_NAMES, len(known)):
            raise Misuse(f"a task can spend under at most {money.MAX_NAMES} names; {', '.join(amounts)} passes that")
        for claim, share in zip(batch, money.shares(amounts, len(batch)), strict=True):
            claim.spent = money.add(claim.spent or {}, share)
        run.notes.spent_outside_steps |= run.note_paid() is None
    for claim in batch:
        run.session.report_spending(claim)
