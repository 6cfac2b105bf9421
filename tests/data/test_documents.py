"""A row for each document, image or recording."""

import codecs
import io
import os
import random

import pypdfium2
import pytest

from rowmill import BadJob, InputRefused
from support.pdfs import pdf, scan

DOCUMENTS = {"format": "documents"}


def test_each_kind_of_document_gives_its_path_and_its_text(data, caplog):
    page = "<html><head><title>T</title><style>p {}</style></head>"
    page += "<body><script>x()</script><h1>Tea</h1><p>Caf&eacute; <b>now</b>"
    files = {
        "10.TXT": 'He said "stop.',
        "2.md": "# Title\n\n- item\n",
        "_index.md": "Hugo's",
        "empty.txt": "",
        "sub/page.html": page,
        "sub/paper.pdf": pdf("First line\nand a hyphen-\nated Café.", "", "Last page."),
        ".hidden.md": "no",
        "out.jsonl.report.html": "no",
        "slides.pptx": "no",
    }
    for name, content in files.items():
        data.file(f"in/{name}", content)
    assert data.rows(data.folder / "in", **DOCUMENTS) == [
        {"path": "2.md", "text": "# Title\n\n- item\n"},
        {"path": "10.TXT", "text": 'He said "stop.'},
        {"path": "_index.md", "text": "Hugo's"},
        {"path": "empty.txt", "text": ""},
        {"path": "sub/page.html", "text": "Tea\n\nCafé now"},
        {"path": "sub/paper.pdf", "text": "First line\nand a hyphenated Café.\n\nLast page."},
    ]
    assert "Not read as data: slides.pptx." in caplog.text
    assert data.read(data.folder / "in", **DOCUMENTS).place(5) == "sub/paper.pdf"


TEXT = "Děkuji, přišlo včas a v pořádku.\nPříště si objednám znovu, určitě ještě letos.\n"


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.replace("\n", "\r\n").encode(),
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.encode("utf-16"),
        TEXT.encode("cp1250"),
    ],
    ids=["crlf", "bom", "utf-16", "cp1250"],
)
def test_text_is_the_same_however_it_was_saved(data, saved):
    assert data.column(data.file("a.txt", saved), **DOCUMENTS) == [TEXT]


def test_a_file_that_gives_no_text_fails_its_own_row(data):
    files = {
        "1.pdf": scan(),
        "2.pdf": pdf("a")[:40],
        "3.pdf": b"",
        "4.txt": b"\x89PNG\0\0\1\2" * 9,
        "5.md": "x" * 2**21,
    }
    for name, content in (files | {"7.md": "fine"}).items():
        data.file(f"in/{name}", content)
    os.symlink("nowhere", data.folder / "in" / "6.md")
    [rows] = data.read(data.folder / "in", max_record_mb=1, **DOCUMENTS).partitions()
    causes = [
        "no text layer, as a scan",
        "PDF cannot be read",
        "PDF cannot be read",
        "not text",
        "larger than 1 MiB",
        "is gone",
    ]
    for index, cause in enumerate(causes):
        assert rows.failures[index].detail.startswith(f"{index + 1}.") and cause in rows.failures[index].detail
    assert rows.values("text") == [None] * 6 + ["fine"]


def test_a_scanned_page_among_others_is_named(data, caplog):
    mixed, file = pypdfium2.PdfDocument(pdf("Typed.")), io.BytesIO()
    mixed.import_pages(pypdfium2.PdfDocument(scan()))
    mixed.save(file)
    assert data.column(data.file("a.pdf", file.getvalue()), **DOCUMENTS) == ["Typed."]
    assert "a.pdf has pages with a picture and no text: 2." in caplog.text


def test_a_glob_takes_any_text_and_a_limit_reads_no_further(data):
    for name in ("a.py", "b.py", "c.md"):
        data.file(f"in/lang=en/{name}", name)
    rows = data.rows(f"{data.folder}/in/**/*.py", limit=1, **DOCUMENTS)
    assert rows == [{"path": "lang=en/a.py", "text": "a.py", "lang": "en"}]
    assert "there is no such file" in data.refusal(data.folder / "gone.pdf", **DOCUMENTS)
    with pytest.raises(BadJob, match="delimiter: it has no effect, since the input is read as documents"):
        data.read(data.folder / "in", delimiter=";", **DOCUMENTS)


@pytest.mark.parametrize(
    ("files", "format"),
    [
        ({"a.txt": 'Dear all,\n"It is late, he said.\nBye\n', "b.txt": "Hello\nthere\n"}, "documents"),
        ({"a.txt": "A letter\nof two lines\n"}, "documents"),
        ({"a.txt": "One line."}, "documents"),
        ({"a.md": "# Title", "b.pdf": pdf("a")}, "documents"),
        ({"a.md": "# Title", "figure.png": ""}, "documents or images"),
        ({"a.mp3": "", "cover.jpg": ""}, "images or audio"),
    ],
)
def test_files_that_are_no_table_are_refused_with_the_option_that_reads_them(data, files, format):
    for name, content in files.items():
        data.file(f"in/{name}", content)
    assert data.refusal(data.folder / "in").endswith(f"For a row for each file, set input_options.format to {format}.")


@pytest.mark.parametrize("names", [["2.png", "10.JPG", "_DSC1.jpg", "_raw/a.webp"], ["a.wav", "b/c.MP3"]])
def test_a_folder_of_images_or_audio_gives_a_row_for_each_file(data, names):
    for name in [*names, "README.md", ".DS_Store"]:
        data.file(f"in/{name}", b"")
    assert data.column(data.folder / "in", "path") == names
    assert data.column(data.folder / "in" / names[0], "path") == names[:1]
    assert data.column(f"{data.folder}/in/*{names[0][1:]}", "path") == names[:1]


def test_a_table_among_images_is_still_the_input(data):
    data.file("in/a.png", b"")
    data.file("in/labels.txt", "path\tlabel\na.png\tcat\n")
    assert data.rows(data.folder / "in", columns=["path"]) == [{"path": "a.png", "label": "cat"}]
    assert data.rows(data.folder / "in", format="images") == [{"path": "a.png"}]


def test_an_edited_file_costs_only_the_parts_that_changed(run, server):
    chance, folder = random.Random(0), run.folder / "papers"
    lines = [" ".join(str(chance.randrange(1000)) for _ in range(10)) for _ in range(100)]
    folder.mkdir()
    (folder / "a.md").write_text("Another document.")
    steps = [{"name": "part", "split": "text", "size": 80}, {"name": "gist", "prompt": "{{ part }}"}]
    job = {"input": folder, "input_options": DOCUMENTS, "output": folder / "out.jsonl", "prompt": None, "steps": steps}

    (folder / "b.pdf").write_bytes(pdf("\n".join(lines[:50]), "\n".join(lines[50:])))
    run(**job)
    assert len(server.prompts) > 15
    (folder / "b.pdf").unlink()
    (folder / "renamed.pdf").write_bytes(
        pdf("\n".join([*lines[:3], "A new line.", *lines[3:50]]), "\n".join(lines[50:]))
    )
    run(**job)
    assert "A new line." in "".join(server.prompts) and len(server.prompts) <= 3


def test_an_empty_folder_is_refused_unless_it_is_allowed(run):
    (run.folder / "papers").mkdir()
    job = {"input": run.folder / "papers", "input_options": DOCUMENTS}
    with pytest.raises(InputRefused, match="there are no files to read"):
        run(**job)
    assert run(**job, allow_empty=True)["rows"]["total"] == 0


@pytest.mark.parametrize(
    ("page", "words"),
    [
        ("<font size=2>" * 400 + "a<br>b", "a b"),
        (f'<p>a</p><img src="data:image/png;base64,{"A" * 11_000_000}"><p>b</p>', "a b"),
        ("<?xml version='1.0' encoding='utf-8'?><html><body><p>a</p></body></html><p>b", "a b"),
        (
            "<dl><dt>a</dt><dd>1</dd><dd>2</dd></dl><section>b</section><section>10<sup>2</sup></section>",
            "a 1 2 b 10^2",
        ),
        ("<p hidden>no</p>a <template><p>no</p></template><noscript>no</noscript>b", "a b"),
        ('<meta charset="iso-8859-2"><p>Łódź'.encode("iso-8859-2"), "Łódź"),
        ('<meta charset="iso-2022-jp"><p>東京'.encode("iso-2022-jp"), "東京"),
        ('<meta charset="iso-8859-1"><p>Łódź', "Łódź"),
        ("", ""),
    ],
    ids=["unclosed", "picture", "after the end", "blocks", "hidden", "charset", "7 bits", "stale charset", "empty"],
)
def test_a_page_gives_all_that_a_browser_shows(data, page, words):
    [text] = data.column(data.file("a.html", page), **DOCUMENTS)
    assert text.split() == words.split()


@pytest.mark.parametrize("depth", [1500, 3000])
def test_a_page_that_cannot_be_read_to_its_end_fails(data, depth):
    assert "nested too deeply" in data.problems(data.file("a.html", "a" + "<div>" * depth + "b"), **DOCUMENTS)[0]


def test_a_hyphen_at_a_lines_end_stays_unless_it_is_between_small_letters(data):
    file = data.file("a.pdf", pdf("A non-\nUS case of COVID-\n19 was re-\nported."))
    assert data.column(file, **DOCUMENTS) == ["A non-US case of COVID-19 was reported."]
