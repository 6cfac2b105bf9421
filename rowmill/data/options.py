"""An option that an input would ignore is refused."""

from collections.abc import Collection

from rowmill.errors import BadJob
from rowmill.job.settings import InputSettings

# These say how input_schema reads text, wherever the text came from.
_FOR_ANY_INPUT = {"decimal_mark", "date_order"}


def refuse_other_options(settings: InputSettings, used: Collection[str], kind: str) -> None:
    """`kind` follows "the input is"."""
    if given := sorted(settings.options.model_dump(exclude_defaults=True).keys() - _FOR_ANY_INPUT - set(used)):
        raise BadJob(f"input_options.{given[0]}: it has no effect, since the input is {kind}. Leave it out.")
