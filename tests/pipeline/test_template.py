import pytest

from rowmill import BadJob
from rowmill.errors import RowError
from rowmill.modes.template import Template

ROW = {"text": "café <b>", "gap": None, "stars": 4, "tags": ["a", None], "Review Text": "fine", "range": "wide"}


def render(source):
    template = Template(source)
    return template.render([ROW.get(name) for name in template.names])


@pytest.mark.parametrize(
    ("source", "rendered"),
    [
        ("{{ text }} has {{ stars }}\n", "café <b> has 4\n"),
        ('{"a": {{ stars }}}', '{"a": 4}'),
        ("[{{ gap }}]", "[]"),
        ("[{{ gap | upper }}{{ gap.field }}]", "[]"),
        ("{% if gap is none %}null{% endif %} {{ gap or 'else' }}", "null else"),
        ("{{ row['Review Text'] }}", "fine"),
        ("{{ range }}", "wide"),
        ("{% for n in range(2) %}{{ tags[n] }};{% endfor %}", "a;;"),
        ("{{ text | tojson }} {{ gap | tojson }}", '"café <b>" null'),
    ],
)
def test_a_template_renders(source, rendered):
    assert render(source) == rendered


def test_a_template_that_fails_on_a_row_fails_that_row():
    with pytest.raises(RowError, match="template: "):
        render("{{ text + stars }}")


def test_a_template_cannot_change_from_run_to_run():
    with pytest.raises(BadJob, match="random"):
        Template("{{ tags | random }}")
