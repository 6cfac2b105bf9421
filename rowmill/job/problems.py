"""pydantic's errors, as lines that name a field and say what it takes."""

from pydantic import ValidationError

from rowmill.job.section import Section


def describe_problems(error: ValidationError, section: type[Section]) -> list[str]:
    fields = section.field_paths()
    lines: dict[str, str] = {}
    for problem in error.errors():
        steps = [str(step) for step in problem["loc"]]
        # A union adds the name of each of its types to the place.
        known = [".".join(steps[:end]) for end in range(len(steps), 0, -1) if ".".join(steps[:end]) in fields]
        name = known[0] if known else ""
        message = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        if problem["type"] == "missing":
            message = "it is missing. Set it"
        if problem["type"] != "value_error":
            message = f"{message.rstrip('.')}. {fields[name].description if known else ''}".rstrip()
        lines.setdefault(name, ": ".join(filter(None, (name, message))))
    return list(lines.values())
