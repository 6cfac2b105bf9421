"""What a request needs of the images or the audio in a cell."""

from rowmill.media.resolver import attachments_of


def resolve(resolver, cell):
    """The digests of the cell's files, and a request's attachments."""
    files = resolver.files(cell)
    return [file.digest for file in files], attachments_of(files) if files else None
