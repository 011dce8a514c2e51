"""Named amounts, such as `usd` and `tokens`, as exact decimals."""

import json
import re
from collections.abc import Mapping
from decimal import ROUND_CEILING, ROUND_DOWN, Context, Decimal, InvalidOperation
from numbers import Real

from fanout_core.model.errors import InvalidInput

Amounts = dict[str, Decimal]

UNPRICED = "unpriced_calls"  # What a provider's call spends in place of `usd`, if its price is unknown.
MAX_NAMES = 20
MAX_AMOUNT = 10**15
_PLACES = 18
_NAME = re.compile("[A-Za-z][A-Za-z0-9_]{0,39}")
_EXACT = Context(prec=60)  # The thread's own context is the user's, and may round.


def check_amounts(given: object, field: str) -> Amounts:
    """Return a user's amounts, or raise InvalidInput. `field` is "budget" or "spend"."""
    if not isinstance(given, Mapping):
        raise InvalidInput(f'{field} must be names with amounts, such as {{"usd": 50}}, not {given!r:.60}', field)
    if len(given) > MAX_NAMES:
        raise InvalidInput(f"{field} can have at most {MAX_NAMES} names, not {len(given)}", field)
    for name in given:
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise InvalidInput(
                f"{field} has the name {name!r:.60}; use up to 40 letters, digits and underscores, with a letter first",
                field,
            )
    return {name: _check_amount(amount, name, field) for name, amount in given.items()}


def _check_amount(given: object, name: str, field: str) -> Decimal:
    try:
        # By its text, so that the float 0.1 is a tenth.
        amount = Decimal(str(given) if isinstance(given, Real | Decimal | str) else "NaN")
    except (InvalidOperation, ValueError):
        amount = Decimal("NaN")
    if not (amount.is_finite() and 0 <= amount <= MAX_AMOUNT):
        raise InvalidInput(f"{field} {name} must be a number from 0 to {MAX_AMOUNT:,}, not {given!r:.60}", field)
    if int(amount.as_tuple().exponent) < -_PLACES:
        amount = amount.quantize(Decimal(f"1e-{_PLACES}"), context=_EXACT)
    return amount.copy_abs()


def add(totals: Amounts, more: Amounts) -> Amounts:
    return totals | {name: _EXACT.add(totals.get(name, 0), amount) for name, amount in more.items()}


def shares(amounts: Amounts, count: int) -> list[Amounts]:
    """That many even shares, of which the first takes what rounding leaves over."""
    if count == 1:
        return [amounts]
    place = Decimal("1e-12")
    share = {name: _EXACT.divide(amount, count).quantize(place, ROUND_DOWN, _EXACT) for name, amount in amounts.items()}
    first = {name: _EXACT.fma(share[name], 1 - count, amount) for name, amount in amounts.items()}
    return [first, *[share] * (count - 1)]


def as_text(amounts: Amounts) -> dict[str, str]:
    """For JSON, whose readers would round a number."""
    return {name: f"{amount:f}" for name, amount in amounts.items()}


def readable(amount: Decimal) -> str:
    """For people: rounded to two decimal places, or to four significant digits if that keeps more."""
    whole, _, fraction = f"{amount:,.{max(2, 3 - amount.adjusted())}f}".partition(".")
    return f"{whole}.{fraction.rstrip('0'):0<2}" if int(fraction) else whole


def describe(amounts: Amounts, budget: Amounts | None = None) -> str:
    """Such as "1,250 tokens, 0.30 of 50 usd, 2 calls of unknown price"."""
    bounds = {name: f" of {readable(amount)}" for name, amount in (budget or {}).items()}
    shown = dict.fromkeys(bounds, Decimal(0)) | amounts
    units = {name: name for name in sorted(shown) if name != UNPRICED}
    if UNPRICED in shown:
        units[UNPRICED] = f"{'call' if shown[UNPRICED] == 1 else 'calls'} of unknown price"
    return ", ".join(f"{readable(shown[name])}{bounds.get(name, '')} {unit}" for name, unit in units.items())


def summary(spent: Amounts, projected: Amounts, with_economy: Amounts) -> str:
    cheaper = f", or {readable(with_economy['usd'])} usd with economy" if with_economy else ""
    outlook = f" Projected for the whole task: {describe(projected)}{cheaper}." if projected else ""
    return f"Spent {describe(spent)}.{outlook}"


def enough(expected: Decimal) -> Decimal:
    """A round budget with a tenth to spare."""
    return Context(prec=2, rounding=ROUND_CEILING).multiply(expected, Decimal("1.1"))


def loads(text: str | None) -> Amounts:
    """Read amounts as the database has them."""
    return dict(sorted(json.loads(text, parse_float=Decimal, parse_int=Decimal).items())) if text else {}
