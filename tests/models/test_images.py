import base64
import hashlib
import io
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from PIL import Image

from rowmill.errors import BadJob, RowError
from rowmill.job import Job
from rowmill.job.split import mode_settings
from rowmill.media.images import ImageResolver, inline_images
from support.attachments import resolve
from support.models import VISION, ask, request, texts
from support.pictures import COLOUR_QUESTION, data_url, picture

pytestmark = pytest.mark.usefixtures("release_after_module")

RED, BLUE = picture("red"), picture("blue")


def digest(content):
    return hashlib.sha256(content).hexdigest()


def resolver_for(scratch, **fields):
    settings = mode_settings(Job(model="any", **fields))
    return ImageResolver(settings.images, settings.input, scratch)


def message(digests, text="Describe it."):
    parts = [*({"type": "image", "digest": each} for each in digests), {"type": "text", "text": text}]
    return [{"role": "user", "content": parts}]


@pytest.fixture
def data(tmp_path):
    """The input's folder, with a private image beside it."""
    folder = tmp_path / "data"
    (folder / "pictures").mkdir(parents=True)
    (folder / "rows.csv").write_text("image\n")
    (folder / "pictures" / "red [1].png").write_bytes(RED)
    (tmp_path / "data-private").mkdir()
    (tmp_path / "data-private" / "blue.png").write_bytes(BLUE)
    return folder


@pytest.fixture
def sent(data, tmp_path):
    """The images that a server would get for a cell."""

    def send(cell, meanwhile=lambda: None, **fields):
        fields = {"input": str(data / "rows.csv"), "image_column": "image"} | fields
        digests, attachments = resolve(resolver_for(tmp_path / "scratch", **fields), cell)
        meanwhile()
        settings = mode_settings(Job(model="any", **fields)).images
        parts = inline_images(message(digests), attachments, settings)[0]["content"][:-1]
        return [base64.b64decode(part["image_url"]["url"].partition(",")[2]) for part in parts]

    return send


@pytest.fixture
def web(monkeypatch):
    monkeypatch.setattr("rowmill.media.sources.WEB_PAUSES", (0, 0))
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            busy = self.path.endswith("busy.png") and len(asked) == 1
            self.send_response(503 if busy else 302 if "moved" in self.path else 404 if "gone" in self.path else 200)
            self.send_header("Location", "/private/red.png")
            self.end_headers()
            self.wfile.write(RED)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


def test_an_image_is_known_by_its_content_however_the_cell_gives_it(data, tmp_path, sent):
    path = data / "pictures" / "red [1].png"
    cells = [
        "pictures/red [1].png",
        " ./pictures/../pictures/red [1].png ",
        str(path),
        f"file://{path}",
        RED,
        data_url(RED),
        {"bytes": RED, "path": "its-old-name.png"},
        {"bytes": None, "path": "pictures/red [1].png"},
    ]
    resolver = resolver_for(tmp_path / "scratch", input=data / "rows.csv")
    assert [resolve(resolver, cell)[0] for cell in cells] == [[digest(RED)]] * len(cells)
    assert [sent(cell) for cell in cells] == [[RED]] * len(cells)


def test_a_cell_holds_no_image_or_several_in_order(sent):
    assert [sent(cell) for cell in (None, "", " ", [], [None], {"bytes": None, "path": None})] == [[]] * 6
    assert sent([BLUE, "pictures/red [1].png", None, BLUE]) == [BLUE, RED, BLUE]
    assert sent(json.dumps([data_url(BLUE), "pictures/red [1].png"])) == [BLUE, RED]


@pytest.mark.parametrize(
    ("cell", "error"),
    [
        ("nowhere.png", "missing image: .*nowhere.png does not exist"),
        ("pictures", "missing image: .* is not a file"),
        ("pipe.png", "missing image: .* is not a file"),
        ("a\0.png", "missing image"),
        ("\ud800.png", "missing image"),
        ("x" * 5000, "missing image: .{,250}$"),
        ("rows.csv", "broken image: .*rows.csv is none of PNG, JPEG"),
        (picture(kind="EPS"), "broken image: .* is none of"),
        (picture(kind="JPEG", size=(400, 400))[:1500], "broken image: .*truncated"),
        (picture(0, mode="1", size=(10_000, 10_000)), "broken image: .* is over 80 megapixels"),
        ("data:image/png;base64,A", "broken image"),
        (7, "broken image: 7 is not a path"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_missing_or_broken_image_fails_its_row(data, sent, cell, error):
    os.mkfifo(data / "pipe.png")
    with pytest.raises(RowError, match=error):
        sent(cell)


def test_an_image_that_changes_during_the_run_is_not_answered_under_its_old_key(data, sent):
    with pytest.raises(RowError, match="changed image"):
        sent("pictures/red [1].png", lambda: (data / "pictures" / "red [1].png").write_bytes(BLUE))


@pytest.mark.parametrize(
    "cell", ["../data-private/blue.png", "{private}/blue.png", "file://{private}/blue.png", "link.png"]
)
def test_a_dataset_cannot_read_outside_its_folder_unless_the_job_allows_it(data, sent, cell):
    private = data.with_name("data-private")
    (data / "link.png").symlink_to(private / "blue.png")
    cell = cell.format(private=private)
    with pytest.raises(RowError, match=r"forbidden image: .*image_access\.folders"):
        sent(cell)
    assert sent(cell, image_access={"folders": [str(private)]}) == [BLUE]


def test_an_input_on_another_file_system_reads_its_own_folder_only(tmp_path, sent):
    root = f"memory://{tmp_path.name}"
    for name, content in {"data/rows.csv": b"image\n", "data/red.png": RED, "other/blue.png": BLUE}.items():
        fsspec.filesystem("memory").pipe_file(f"{root}/{name}", content)
    remote = f"{root}/data/rows.csv"
    assert sent(["red.png", f"{root}/data/red.png"], input=remote) == [RED, RED]
    for cell in ("../other/blue.png", f"{root}/other/blue.png", f"{root}/data/red.png::{root}/other/blue.png"):
        with pytest.raises(RowError, match="forbidden image"):
            sent(cell, input=remote)
    assert sent(f"{root}/other/blue.png", image_access={"folders": [f"{root}/other"]}) == [BLUE]


def test_images_beside_an_input_on_a_named_host_are_read_from_that_host(tmp_path, sent):
    hosts = []

    class Hosted(MemoryFileSystem):
        """Like SFTP and HDFS, it keeps the host out of its paths."""

        protocol = "hosted"

        def __init__(self, host=None, **options):
            super().__init__(**options)
            hosts.append(host)

        @classmethod
        def _strip_protocol(cls, path):
            return urlsplit(path).path

        @staticmethod
        def _get_kwargs_from_urls(path):
            return {"host": urlsplit(path).hostname}

    fsspec.register_implementation("hosted", Hosted, clobber=True)
    fsspec.filesystem("memory").pipe_file(f"/{tmp_path.name}/red.png", RED)
    assert sent("red.png", input=f"hosted://ours/{tmp_path.name}/*.csv") == [RED]
    with pytest.raises(RowError, match="forbidden image"):
        sent(f"hosted://theirs/{tmp_path.name}/red.png", input=f"hosted://ours/{tmp_path.name}/*.csv")
    assert set(hosts) == {"ours"}


def test_images_that_were_read_ahead_are_not_read_again(web, data, tmp_path):
    url, asked = web
    resolver = resolver_for(tmp_path, input=data / "rows.csv", image_access={"web": True})
    cells = [f"{url}/1.png", [{"path": f"{url}/2.png"}, BLUE], None, f"{url}/gone.png"]
    resolver.read_ahead(cells)
    assert sorted(asked) == ["/1.png", "/2.png", "/gone.png"]
    assert [resolve(resolver, cell)[0] for cell in cells[:3]] == [[digest(RED)], [digest(RED), digest(BLUE)], []]
    with pytest.raises(RowError, match="HTTP 404"):
        resolve(resolver, cells[3])
    assert len(asked) == 3


def test_the_web_is_fetched_only_if_the_job_allows_it_and_then_once(web, sent):
    url, asked = web
    with pytest.raises(RowError, match=r"forbidden image: .*image_access\.web"):
        sent(f"{url}/red.png")
    assert asked == []
    assert sent([f"{url}/rosé 1.png"] * 2, image_access={"web": True}) == [RED, RED]
    assert asked == ["/ros%C3%A9%201.png"]


def test_an_allowed_web_prefix_is_not_left_by_dots_or_a_redirect(web, sent):
    url, asked = web
    access = {"folders": [f"{url}/public"]}
    assert sent(f"{url}/public/red.png", image_access=access) == [RED]
    for path in ("public/../private/red.png", "public/%2e%2e/private/red.png", "public2/red.png", "public/moved.png"):
        with pytest.raises(RowError, match="forbidden image"):
            sent(f"{url}/{path}", image_access=access)
    assert asked == ["/public/red.png", "/public/moved.png"]


def test_a_busy_web_server_is_asked_again_and_a_missing_page_is_not(web, sent):
    url, asked = web
    assert sent(f"{url}/busy.png", image_access={"web": True}) == [RED]
    with pytest.raises(RowError, match=r"missing image: .*HTTP 404"):
        sent(f"{url}/gone.png", image_access={"web": True})
    assert asked == ["/busy.png", "/busy.png", "/gone.png"]


def test_a_server_gets_what_a_viewer_shows(sent):
    turned = Image.Exif()
    turned[0x0112] = 6
    cells = [
        picture(kind="JPEG", exif=turned),
        picture((0, 0, 0, 0), mode="RGBA"),
        picture("blue", "BMP"),
        picture(0x8000, "TIFF", mode="I;16"),
    ]
    photo, *others = (Image.open(io.BytesIO(content)) for content in sent(cells))
    assert (photo.format, photo.size, photo.getexif().get(0x0112, 1)) == ("JPEG", (48, 64), 1)
    assert [image.getpixel((0, 0)) for image in others] == [(255, 255, 255), (0, 0, 255), (128, 128, 128)]
    assert {image.format for image in others} == {"PNG"}


def test_smolvlm_names_colours_while_a_torn_image_and_an_overlong_row_fail_alone(data, tmp_path):
    fields = {"input": str(data / "rows.csv"), "image_column": "image", "sampling": {"max_tokens": 4}}
    resolver = resolver_for(tmp_path / "scratch", **fields)

    def asking(cell, text=COLOUR_QUESTION):
        digests, attachments = resolve(resolver, cell)
        return request({"messages": message(digests, text)}, attachments=attachments)

    requests = [asking("pictures/red [1].png"), asking(BLUE), asking(RED[:-40]), asking([RED] * 3), asking(None, "Hi")]
    # A quarter of the usual pixels, and so of an image's 64 tokens.
    processor = {"do_image_splitting": False, "max_image_size": {"longest_edge": 256}, "image_seq_len": 16}
    options = {"mm_processor_kwargs": processor, "max_model_len": 64, "batch_size": 4}
    red, blue, torn, overlong, plain = ask(VISION, requests, keep_warm=True, engine_options=options, **fields)
    assert [text.strip(" .").lower() for text in texts([red, blue])] == ["red", "blue"]
    assert plain.prompt_tokens < 16 and 32 < red.prompt_tokens < 48
    assert str(torn).startswith("broken image:")
    assert str(overlong).startswith("too long:")


def test_a_processor_option_that_would_be_ignored_is_refused():
    with pytest.raises(BadJob, match="processor has no option do_splitting"):
        ask(VISION, [], image_column="image", engine_options={"mm_processor_kwargs": {"do_splitting": False}})
