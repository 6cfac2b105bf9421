import pyarrow as pa
import pytest

from rowmill.data import JSON
from rowmill.errors import RowError
from rowmill.modes.structured import Structure

TREE = {"$defs": {"tree": {"type": "object", "properties": {"next": {"$ref": "#/$defs/tree"}}}}, "$ref": "#/$defs/tree"}


@pytest.mark.parametrize(
    ("schema", "type", "text", "value"),
    [
        ({"enum": ["pos", "neg"]}, pa.string(), '"pos"', "pos"),
        ({"type": "integer"}, pa.int64(), "4.0", 4),
        ({"anyOf": [{"type": "number"}, {"type": "null"}]}, pa.float64(), "4", 4.0),
        ({"type": "array", "items": {"type": ["boolean", "null"]}}, pa.list_(pa.bool_()), "[true, null]", [True, None]),
        ({"type": ["string", "integer"]}, JSON, "7", "7"),
        ({"type": "object"}, JSON, '{"free": 1}', '{"free":1}'),
        (TREE, pa.struct({"next": JSON}), '{"next": {}}', {"next": "{}"}),
    ],
)
def test_the_type_comes_from_the_schema(schema, type, text, value):
    structure = Structure(schema)
    assert (structure.type, structure.parse(text)) == (type, value)


@pytest.mark.parametrize("text", ['{"cut', "1.5", '"7"', str(2**63), ""])
def test_an_answer_that_breaks_the_schema_fails_and_is_quoted(text):
    with pytest.raises(RowError, match=r"^invalid output: ") as raised:
        Structure({"type": "integer"}).parse(text)
    assert str(raised.value).endswith(text)
