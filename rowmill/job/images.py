from pydantic import Field, field_serializer

from rowmill._util.secrets import redact
from rowmill.job.section import Section


class ImageAccess(Section):
    """Where a dataset may send Rowmill for images and audio. By default: only the input's own folder."""

    folders: list[str] = Field(default_factory=list)
    """More folders or URL prefixes that images and audio may be read from."""
    web: bool = False
    """Fetch http and https addresses."""

    @field_serializer("folders", when_used="json")
    def _hide_credentials(self, folders: list[str]) -> list[str]:
        return [redact(folder) for folder in folders]
