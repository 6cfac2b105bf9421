from typing import Any

from pydantic import field_validator

from rowmill.errors import did_you_mean
from rowmill.job.section import Section

_ROLES = ("system", "developer", "user", "assistant")


class Message(Section):
    """One turn of a chat."""

    role: str
    """system, developer, user or assistant."""
    content: str
    """A template, as a prompt is."""

    @field_validator("role")
    @classmethod
    def _take_a_known_role(cls, role: str) -> str:
        if role.lower() not in _ROLES:
            hint = did_you_mean(role, _ROLES) or f" Use {', '.join(_ROLES)}."
            raise ValueError(f"there is no role {role}.{hint}")
        return role.lower()

    @field_validator("content", mode="before")
    @classmethod
    def _take_a_whole_number(cls, content: Any) -> Any:
        if type(content) is not int and not isinstance(content, str):
            raise ValueError("a turn's content is text. Put quotes around it.")
        return str(content)
