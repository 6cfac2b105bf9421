"""Mode transcribe against a server, which here says how long each file is that it gets."""

import base64
import io
import subprocess
import sys
import threading
from collections import Counter
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import cycle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from aiohttp import web
from scipy.io import wavfile

import rowmill
from rowmill import BadJob
from rowmill.errors import EngineDown
from support.rows import read_rows, write_rows
from support.server import error
from support.sounds import RATE, encoded, noise, samples_of, silence, wav

ONE, TWO = wav(noise(1)), wav(noise(2))
FIELDS = {"mode": "transcribe", "audio_column": "audio", "prompt": None, "checks": {"max_failed_fraction": 1}}


def length_of(body):
    usage = {"type": "tokens", "input_tokens": 7, "output_tokens": 2}
    return web.json_response({"text": f" {len(samples_of(body['file'])) / RATE:.0f}s", "usage": usage})


@pytest.fixture
def transcribe(run):
    """Writes the files beside the input, with a row for each."""
    run.server.fault = length_of

    def go(files, **fields):
        for name, content in files.items():
            (run.folder / name).write_bytes(content)
        return run([{"audio": name} for name in files], **FIELDS | fields)

    return go


def test_a_server_gets_a_form_with_the_file_the_model_and_the_language(transcribe, run):
    extra = {"extra_body": {"prompt": "Café", "temperature": 0.5}}
    manifest = transcribe({"a.wav": TWO}, language="de", engine_options=extra, payload_log="both")
    [body] = run.server.bodies
    np.testing.assert_array_equal(wavfile.read(io.BytesIO(body.pop("file")))[1], noise(2) / 2**15)
    assert body == {
        "model": "m",
        "language": "de",
        "response_format": "json",
        "prompt": "Café",
        "temperature": "0.5",
    }
    assert (run.server.paths, run.answers) == (["/v1/audio/transcriptions"], ["2s"])
    assert (manifest["tokens"]["prompt"], manifest["tokens"]["completion"]) == (7, 2)
    [line] = read_rows(next(run.folder.glob("*.payloads/*")))
    assert (line["request"]["bytes"], line["response"]["output"]) == (len(TWO), "2s")


def test_only_an_edit_another_language_or_fresh_asks_again(transcribe, run):
    transcribe({"a.wav": ONE, "b.wav": TWO})
    transcribe({"renamed.wav": ONE, "b.wav": wav(noise(3))})
    assert (len(run.server.bodies), run.answers) == (1, ["1s", "3s"])
    for change in ({"language": "en"}, {"fresh": True}):
        transcribe({"a.wav": ONE}, **change)
        assert len(run.server.bodies) == 1


def test_one_recording_is_asked_once_however_its_cells_give_it(transcribe, run):
    transcribe({"a.wav": ONE})
    url = f"data:audio/wav;base64,{base64.b64encode(ONE).decode()}"
    features = [{"bytes": ONE, "path": "gone.wav"}, {"bytes": None, "path": "a.wav"}]
    for cells in ([ONE], [url, f"file://{run.folder}/a.wav"], features):
        pq.write_table(pa.table({"audio": cells}), run.folder / "in.parquet")
        run(input=run.folder / "in.parquet", select=["output"], **FIELDS)
        assert (run.server.bodies, run.answers) == ([], ["1s"] * len(cells))


def test_a_file_that_changes_after_the_plan_is_not_stored_under_its_old_key(transcribe, run):
    files = {"a.wav": ONE, "b.wav": TWO}

    def edit_both(body):
        for name in files:
            (run.folder / name).write_bytes(wav(noise(3)))
        return length_of(body)

    run.server.fault = edit_both
    transcribe(files, concurrency=1)
    [failure] = [row["output_error"] for row in run.rows if row["output_error"]]
    assert failure.startswith("changed audio:")
    run.server.fault = length_of
    transcribe(files)
    assert (len(run.server.bodies), run.answers) == (1, ["1s", "2s"])


@pytest.mark.parametrize("seconds", [0.01, 30, 30.01, 39.99, 40, 101])
def test_every_sample_is_sent_once_and_in_order(transcribe, run, seconds):
    transcribe({"a.wav": wav(noise(seconds))})
    segments = [samples_of(body["file"]) for body in run.server.bodies]
    np.testing.assert_array_equal(np.concatenate(segments), noise(seconds))
    assert all(min(seconds, 10) * RATE <= len(segment) <= 30 * RATE for segment in segments)


def test_a_long_recording_is_cut_at_its_pauses_and_a_fault_costs_one_segment(transcribe, run, quick_retries):
    faults = iter([None, None, error(500), error(500)])
    run.server.fault = lambda body: next(faults, None) or length_of(body)
    transcribe({"a.wav": wav(noise(17.8), silence(0.4), noise(26.6, 1), silence(0.4), noise(19.8, 2))})
    assert run.answers == ["18s 27s 20s"]
    assert list(Counter(body["file"] for body in run.server.bodies).values()) == [1, 1, 3]


def test_stray_faults_do_not_use_up_a_long_recordings_attempts(transcribe, run):
    answers = cycle([False, True])
    busy = partial(error, 429, headers={"Retry-After": "0.01"})
    run.server.fault = lambda body: busy() if run.server.bodies[1:] and not next(answers) else length_of(body)
    transcribe({"a.wav": wav(*[noise(19.8), silence(0.4)] * 6)}, max_attempts=2, payload_log="responses")
    [line] = read_rows(next(run.folder.glob("*.payloads/*")))
    assert (len(run.answers[0].split()), line["attempts"]) == (6, 1)


def test_segments_are_joined_without_a_space_in_scripts_that_have_none(transcribe, run):
    texts = iter(["今日は。", "晴れ", " Next"])
    run.server.fault = lambda body: web.json_response({"text": next(texts)})
    transcribe({"a.wav": wav(noise(19), silence(1), noise(19), silence(1), noise(19))})
    assert run.answers == ["今日は。晴れ Next"]


def test_words_for_silence_are_dropped_and_the_empty_transcript_is_stored(transcribe, run):
    transcribe({"a.wav": wav(silence(2))})
    transcribe({"a.wav": wav(silence(2))})
    assert (run.server.bodies, run.answers, run.rows[0]["output_error"]) == ([], [""], None)


def test_formats_are_decoded_and_those_that_are_cut_short_fail(transcribe, run):
    codecs = {"wav": "pcm_s24le", "flac": "flac", "mp3": "libmp3lame", "mp4": "aac", "webm": "libopus"}
    whole = {f"a.{kind}": encoded(wav(noise(4)), kind, codec) for kind, codec in codecs.items()}
    halves = {f"half-{name}": content[: len(content) // 2] for name, content in whole.items()}
    from_a_pipe = TWO[:4] + b"\xff" * 4 + TWO[8:40] + b"\xff" * 4 + TWO[44:]
    two_rates = b"".join(encoded(TWO, "adts", "aac", rate, "mono") for rate in (48_000, 44_100))
    transcribe(whole | {"pipe.wav": from_a_pipe, "joined.aac": two_rates} | halves)
    assert run.answers == ["4s"] * 5 + ["2s", "4s"] + [None] * 5
    assert all(row["output_error"].startswith(f"broken audio: {run.folder}/half-") for row in run.rows[7:])


def test_joined_mp3_files_are_read_whole_and_much_damage_is_not_passed_over(transcribe, run):
    mp3 = encoded(TWO, "mp3", "libmp3lame")
    transcribe({"joined.mp3": mp3 * 2, "padded.mp3": mp3 + bytes(3000), "hole.mp3": mp3 + bytes(50_000) + mp3})
    assert run.answers == ["4s", "2s", None]


def test_a_wav_whose_header_leaves_sound_out_fails(transcribe, run):
    transcribe({"unclosed.wav": ONE + noise(3).tobytes(), "tagged.wav": ONE + b"ID3" + noise(3).tobytes()})
    assert run.answers == [None, "1s"] and "its header counts only 32,044" in run.rows[0]["output_error"]


@pytest.mark.parametrize(
    ("gains", "mixed"), [([0, 0, 3], 1), ([0, 0, 0, 6, 0, 0], 1), ([1] * 9, 1), ([2, 4], 3), ([1, -1], 1)]
)
def test_no_channel_is_lost_in_the_mix(transcribe, run, gains, mixed):
    file = io.BytesIO()
    wavfile.write(file, RATE, np.outer(noise(1), gains).astype(np.int16))
    transcribe({"a.wav": file.getvalue()})
    np.testing.assert_array_equal(samples_of(run.server.bodies[0]["file"]), noise(1) * mixed)


def test_a_download_that_breaks_off_is_not_transcribed_in_part(run, monkeypatch):
    ogg = encoded(wav(noise(4)), "ogg", "libopus")
    lengths = iter([len(ogg) // 2, len(ogg)])

    class Dropping(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(ogg), ogg[: next(lengths)]))

    monkeypatch.setattr("rowmill.media.sources.WEB_PAUSES", (0,))
    run.server.fault = length_of
    with HTTPServer(("127.0.0.1", 0), Dropping) as site:
        threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
        run([{"audio": f"http://127.0.0.1:{site.server_port}/a.ogg"}], image_access={"web": True}, **FIELDS)
        site.shutdown()
    assert run.answers == ["4s"]


def test_a_space_before_a_path_is_stray_only_if_no_file_has_it(transcribe, run):
    transcribe({"a.wav": ONE, " a.wav": TWO})
    assert run.answers == ["1s", "2s"]
    run([{"audio": cell} for cell in ("  a.wav ", f" {run.folder}/a.wav", " ")], **FIELDS)
    assert run.answers == ["1s", "1s", None]


def test_a_bad_cell_fails_its_own_row_with_the_cause(run, tmp_path_factory):
    run.server.fault = length_of
    outside = tmp_path_factory.mktemp("outside")
    (outside / "a.wav").write_bytes(TWO)
    playlist = f"ffconcat version 1.0\nfile {outside}/a.wav\n".encode()
    for name, content in {"a.wav": ONE, "none.wav": wav(silence(0)), "list.wav": playlist}.items():
        (run.folder / name).write_bytes(content)
    errors = {
        "gone.wav": "missing audio: ",
        "in.jsonl": "is not a whole file of WAV",
        "list.wav": "is not a whole file of WAV",
        "none.wav": "holds no samples",
        '["a.wav", "a.wav"]': "holds 2 files",
        f"{run.server.url}/a.wav": "image_access.web",
        f"{outside}/a.wav": "forbidden audio: ",
        "": "empty: ",
    }
    run([{"audio": cell} for cell in (*errors, "a.wav")], **FIELDS)
    assert [text for text, row in zip(errors.values(), run.rows, strict=False) if text not in row["output_error"]] == []
    assert run.answers[-1] == "1s"
    run([{"audio": f"{outside}/a.wav"}], image_access={"folders": [str(outside)]}, **FIELDS)
    assert run.answers == ["2s"]


def test_a_server_that_refuses_everything_blames_no_recording(transcribe, run):
    transcribe({"a.wav": ONE})
    run.server.fault = lambda body: error(400, "no credit")
    with pytest.raises(EngineDown, match="no row is blamed"):
        transcribe({"a.wav": ONE, "b.wav": TWO})
    assert run.server.controls


def test_a_vllm_without_a_decoder_is_told_apart_from_a_bad_file(transcribe, run):
    run.server.fault = lambda body: error(400, "Invalid or unsupported audio file.")
    with pytest.raises(rowmill.RowmillError, match=r"install `vllm\[audio\]`"):
        transcribe({"a.wav": ONE}, checks={})


def test_recordings_wait_for_memory(transcribe, run, monkeypatch):
    monkeypatch.setattr("rowmill.engines.recordings._MEMORY", 1)
    transcribe({f"{number}.wav": wav(noise(1, number)) for number in range(12)})
    assert (run.answers, max(run.server.loads)) == (["1s"] * 12, 1)


def test_a_step_inherits_the_audio_and_a_later_one_reads_its_transcript(transcribe, run):
    run.server.fault = lambda body: length_of(body) if "file" in body else None
    steps = [{"name": "said", "mode": "transcribe"}, {"name": "gist", "prompt": "{{ said }}"}]
    transcribe({"a.wav": TWO}, mode="generate", language=False, steps=steps)
    assert (run.server.bodies[0]["language"], run.rows[0]["gist"]) == ("no", "echo 2s")


def test_check_shows_each_recording_and_asks_nothing(run):
    (run.folder / "a.wav").write_bytes(ONE)
    write_rows(run.input, [{"audio": "a.wav"}, {"audio": "gone.wav"}])
    shown = repr(rowmill.check(run.job(**FIELDS), show=2))
    assert f"{len(ONE):,} bytes" in shown and "not sent: missing audio" in shown
    assert run.server.bodies == []


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"audio_column": None}, "Set audio_column"),
        ({"audio_column": "sound"}, "audio_column is sound, but the columns are audio"),
        ({"mode": "embed"}, "audio_column has no effect in mode embed"),
        ({"language": "English"}, "language takes a code"),
        ({"batch": True}, "Batch APIs do not take mode transcribe"),
        ({"engine": "anthropic"}, "anthropic has no mode transcribe"),
        ({"engine": "kserve"}, "kserve has no mode transcribe"),
        ({"max_cost": 1, "input_price": 1}, "max_cost cannot tell"),
        ({"engine_options": {"extra_body": {"response_format": "srt"}}}, "extra_body.response_format"),
    ],
)
def test_what_cannot_work_is_refused_by_name(transcribe, fields, message):
    with pytest.raises((ValueError, rowmill.RowmillError), match=message):
        transcribe({"a.wav": ONE}, **fields)


def test_without_the_extra_the_message_says_how_to_install_it(transcribe, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(BadJob, match=r"pip install '\.\[audio\]'"):
        transcribe({"a.wav": ONE})


def test_no_engine_or_mode_imports_the_extra():
    modules = "rowmill.modes.transcribe, rowmill.engines.vllm.engine, rowmill.engines.transformers.engine"
    assert (
        subprocess.check_output([sys.executable, "-c", f"import sys, {modules}; print('av' in sys.modules)"])
        == b"False\n"
    )


def test_samples_in_place_of_a_file_are_refused_with_the_remedy(run):
    with pytest.raises(rowmill.RowmillError, match=r"Give a file, not its decoded values\. Fix the input"):
        run([{"audio": {"array": [0.1], "sampling_rate": RATE}}], **FIELDS)
