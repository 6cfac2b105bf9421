"""A body that uploads a file. It is bytes like any other, so that it can be sent again, or to another server."""

import uuid
from typing import Any, Self

import orjson


class Multipart(bytes):
    content_type: str

    @classmethod
    def of(cls, fields: dict[str, Any], file_name: str, file_type: str, content: bytes) -> Self:
        """A list is a field for each of its items. Values that are not text go as JSON."""
        parts = [
            (f'name="{name}"', value.encode() if isinstance(value, str) else orjson.dumps(value))
            for name, values in fields.items()
            for value in (values if isinstance(values, list) else [values])
        ]
        parts.append((f'name="file"; filename="{file_name}"\r\nContent-Type: {file_type}', content))
        boundary = uuid.uuid4().hex
        written = (
            b"--%b\r\nContent-Disposition: form-data; %b\r\n\r\n%b\r\n" % (boundary.encode(), headers.encode(), value)
            for headers, value in parts
        )
        body = cls(b"".join(written) + f"--{boundary}--\r\n".encode())
        body.content_type = f"multipart/form-data; boundary={boundary}"
        return body
