"""An interface as a set of facts, and what it means to break one.

A fact is a line `SUBJECT: STATEMENT`. Most are promises to a caller, which must stay. A statement
that begins with "requires" is a demand on the caller: it may go, but a subject that was released
must not gain one.
"""

import re

SEPARATOR = ": "
DEMAND = "requires "
BOUND = re.compile(r"(?P<start>.*: requires the (?P<side>min|max)\w+ )(?P<number>-?[\d.]+)")


def subject_of(fact: str) -> str:
    return fact.partition(SEPARATOR)[0]


def is_demand(fact: str) -> bool:
    return fact.partition(SEPARATOR)[2].startswith(DEMAND)


def loosens_a_bound(fact: str, released: set[str]) -> bool:
    """Whether the fact is a minimum below the released one, or a maximum above it."""
    bound = BOUND.fullmatch(fact)
    if not bound:
        return False
    for old_fact in released:
        old = BOUND.fullmatch(old_fact)
        if old and old["start"] == bound["start"]:
            change = float(bound["number"]) - float(old["number"])
            return change < 0 if bound["side"] == "min" else change > 0
    return False


def is_now_free_text(fact: str, current: set[str]) -> bool:
    """Whether the fact is a listed value of a flag that now takes values beyond any list.

    The help cannot show that the value still works, so the command's own tests must.
    """
    subject = subject_of(fact)
    is_listed_value = fact.startswith(f"{subject}: may be ") and not fact.endswith(" repeated")
    takes_a_value = f"{subject}: takes a value" in current
    return (
        is_listed_value and takes_a_value and f"{subject}: requires a listed value" not in current
    )


def breaks(released: set[str], current: set[str]) -> list[str]:
    """A message for each way in which `current` would break a caller of `released`."""
    released_subjects = {subject_of(fact) for fact in released}
    messages = []
    for fact in sorted(released - current):
        if not is_demand(fact) and not is_now_free_text(fact, current):
            messages.append(f"removed or changed: {fact}")
    for fact in sorted(current - released):
        is_new_demand = is_demand(fact) and subject_of(fact) in released_subjects
        if is_new_demand and not loosens_a_bound(fact, released):
            messages.append(f"newly demanded: {fact}")
    return messages
