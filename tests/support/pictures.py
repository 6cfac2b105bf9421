"""Images for tests."""

import base64
import io

from PIL import Image

COLOUR_QUESTION = "What colour is this image? Answer with one word."


def picture(colour="red", kind="PNG", size=(64, 48), mode="RGB", **settings):
    buffer = io.BytesIO()
    Image.new(mode, size, colour).save(buffer, kind, **settings)
    return buffer.getvalue()


def data_url(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"
