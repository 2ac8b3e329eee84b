"""An interface as a set of facts, and what it means to break one.

A fact is a line `SUBJECT: STATEMENT`. Most are promises to a caller, which must stay. A statement
that begins with "requires" is a demand on the caller: it may go, but a subject that was released
must not gain one.
"""

SEPARATOR = ": "
DEMAND = "requires "


def subject_of(fact: str) -> str:
    return fact.partition(SEPARATOR)[0]


def is_demand(fact: str) -> bool:
    return fact.partition(SEPARATOR)[2].startswith(DEMAND)


def breaks(released: set[str], current: set[str]) -> list[str]:
    """A message for each way in which `current` would break a caller of `released`."""
    released_subjects = {subject_of(fact) for fact in released}
    messages = []
    for fact in sorted(released - current):
        if not is_demand(fact):
            messages.append(f"removed or changed: {fact}")
    for fact in sorted(current - released):
        if is_demand(fact) and subject_of(fact) in released_subjects:
            messages.append(f"newly demanded: {fact}")
    return messages
