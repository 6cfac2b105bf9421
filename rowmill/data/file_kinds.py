"""Files that are a row each, and no table of rows: documents, images and audio."""

from collections.abc import Collection

DOCUMENTS = "documents"
ROW_FOR_EACH_FILE = {
    DOCUMENTS: (".txt", ".text", ".md", ".markdown", ".mdx", ".rst", ".html", ".htm", ".xhtml", ".pdf"),
    "images": (".jpg", ".jpeg", ".jfif", ".png", ".gif", ".webp", ".bmp", ".tif", ".tiff", ".avif"),
    "audio": (".wav", ".mp3", ".flac", ".ogg", ".oga", ".opus", ".m4a", ".aac", ".aif", ".aiff", ".wma", ".webm"),
}
"""Each format's extensions."""


def formats_among(extensions: Collection[str]) -> list[str]:
    return [format for format, own in ROW_FOR_EACH_FILE.items() if any(one in extensions for one in own)]


def suggestion(extensions: Collection[str]) -> str:
    """A sentence to add to a refusal, or nothing."""
    formats = formats_among(extensions)
    return f" For a row for each file, set input_options.format to {' or '.join(formats)}." if formats else ""
