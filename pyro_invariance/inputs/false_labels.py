"""Text that would pass for labels, but holds numbers, dates or two spellings of one label."""

from __future__ import annotations

import re
from collections.abc import Hashable

from pyro_invariance.inputs.table import Levels, listed

_SYMBOL = r"[A-Z]{0,3}[$£¤¥₠-⃀฿]"
_CODE = "USD|EUR|GBP|JPY|CNY|RMB|CHF|CAD|AUD|NZD|HKD|SGD|INR|KRW|BRL|MXN|SEK|NOK|DKK|PLN|CZK|RUB|TRY|ZAR|Rs|Rp|kr|Fr"
_QUANTITY = re.compile(
    rf"""[-+\u2212(<>~]?\s? (?: {_SYMBOL} | (?:{_CODE})\.? | [^\W\d]+(?=\s-?\d+[.,]\d) )? \s?[-+\u2212]?
    [.,]?\d[\d.,'\s]*? (?:[eE][-+]?\d+)?
    (?: \s?(?:{_SYMBOL}|[%)]) | (?P<unit> \s?(?!(?:st|nd|rd|th)$) (?:[^\W\d]|[°/])[\w°/^²³.]{{0,11}} ) )?""",
    re.VERBOSE,
)
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_CLOCK = r"\d\d?:\d\d(?::\d\d(?:\.\d+)?)?\s?(?:[ap]m|z|utc|[-+]\d\d:?\d\d)?"
_DATE = re.compile(
    rf"""{_CLOCK} | (?: \d{{4}}-(?:0[1-9]|1[0-2]) | \d{{1,4}}([-/.])\d\d?\1\d{{1,4}}
    | \d\d?[-\s.]*{_MONTH}[-\s,]*\d{{2,4}} | {_MONTH}\s\d\d?,?\s\d{{4}} ) (?:[T\s,]+{_CLOCK})?""",
    re.VERBOSE | re.IGNORECASE,
)


def refuse_false_labels(levels: Levels, where: str) -> None:
    texts = [str(label) for label in levels if not isinstance(label, bool)]
    is_dated = any(hasattr(label, "isoformat") or hasattr(label, "total_seconds") for label in levels)
    if is_dated or 2 * sum(1 for text in texts if _DATE.fullmatch(text)) > len(levels):
        raise ValueError(
            f"{where} holds dates or times ({listed(texts, 2)}). Convert them to numbers, such as days since a "
            "start, or give the column a categorical type if they are labels."
        )
    matches = [match for text in texts if (match := _QUANTITY.fullmatch(text))]
    # "5km" and "7km" are quantities, and so is "5 m" beside them. "5A" and "5B" are classes.
    attached = {match["unit"] for match in matches if match["unit"] and not match["unit"][0].isspace()}
    numeric = [match[0] for match in matches if len(attached) == 1 or match["unit"] not in attached or "." in match[0]]
    if 2 * len(numeric) > len(levels):
        raise ValueError(
            f"{where} is text that holds numbers ({listed(numeric, 3)}). Convert it to numbers (mind units, decimal "
            "commas and markers of missing values), or give it a categorical type if these are labels."
        )


def refuse_respellings(levels: Levels, where: str) -> None:
    spellings: dict[str, Hashable] = {}
    for label in (label for label in levels if isinstance(label, str)):
        if (other := spellings.setdefault(label.casefold().rstrip("."), label)) != label:
            raise ValueError(
                f"{where} has the labels {other!r} and {label!r}, which look like one label. Use one spelling, "
                "or give the column a categorical type if they are different categories."
            )
