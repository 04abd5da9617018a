"""One line for data that does not fit its schema."""

from pydantic import ValidationError


def first_fault(error: ValidationError) -> str:
    fault = error.errors()[0]
    place, message = ".".join(map(str, fault["loc"])), fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "missing":
        return f"it lacks {place!r}"
    if not place:
        return message
    return f"{place}: {message[0].lower()}{message[1:]}, got {fault['input']!r:.60}"
