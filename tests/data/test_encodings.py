import codecs

import pytest

# More than the two blocks from which an encoding is chosen.
MEGABYTES = f"1,{'a' * 1000}\n" * 2200


def one_row(text, encoding):
    return f"id;text\n1;{text}\n".encode(encoding)


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "Größe passt nicht – “schön” wär’s, 5 €"),
        ("cp1252", "¿Qué tal? Não gostei. Søren købte æbler"),
        *(("cp1252", word) for word in ("£5", "it’s", "naïve", "25°C", "½")),
        ("cp932", "とても良い商品でした。配送も早かったです。"),
        ("euc_jis_2004", "とても良い商品でした。配送も早かったです。"),
        ("cp950", "這個產品的品質很好，價格也很合理～下次還會再買"),
        (
            "cp1251",
            "Очень хороший чайник, быстро закипает. Не рекомендую, сломался через неделю. "
            "Доставка была долгой, но товар отличный. "
            "Спасибо продавцу, всё пришло вовремя и в хорошей упаковке",
        ),
        ("cp1251", "Спасибо"),
        ("cp1250", "Děkuji, přišlo včas"),
        ("cp1250", "Nie polecam, się psuje"),
        ("cp1254", "Teşekkür ederim, ürünü çok beğendim. Kargo hızlıydı ve satıcı çok ilgiliydi."),
        ("mac-roman", "Très bon café"),
        ("cp850", "Die Größe passt nicht, für Männer wäre eine längere Ausführung schöner"),
    ],
)
def test_a_legacy_encoding_is_read_with_a_warning_that_names_it(data, caplog, encoding, text):
    assert data.column(data.file("a.csv", one_row(text, encoding))) == [text]
    assert f"read as {encoding}, which gives: 1;{text[:10]}" in caplog.text
    assert "input_options.encoding" in caplog.text


@pytest.mark.parametrize(
    ("encoding", "text"), [("cp1254", "Teşekkür ederim, beğendim"), ("cp850", "Größe passt nicht")]
)
def test_a_guess_from_a_few_words_is_shown_and_the_option_overrules_it(data, caplog, encoding, text):
    path = data.file("a.csv", one_row(text, encoding))
    assert data.column(path, encoding=encoding) == [text]
    assert not caplog.text
    [guessed] = data.column(path)
    assert f"which gives: 1;{guessed}" in caplog.text


@pytest.mark.parametrize("text", ["é", "<meta charset=koi8-r> é", "a\0b", "é\0"])
def test_utf8_is_read_without_a_warning_whatever_its_cells_say(data, caplog, text):
    assert data.column(data.file("a.csv", one_row(text, "utf-8"))) == [text]
    assert not caplog.text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_outranks_the_option(data, encoding):
    assert data.column(data.file("a.csv", one_row("thé", encoding)), encoding="cp1251") == ["thé"]


@pytest.mark.parametrize(
    ("mark", "encoding", "damage"), [(codecs.BOM_UTF8, "utf-8", b"\xe9"), (codecs.BOM_UTF16_LE, "utf-16-le", b"\0\xd8")]
)
def test_damage_after_a_byte_order_mark_breaks_only_its_row(data, mark, encoding, damage):
    path = data.file("a.csv", mark + "id,text\n1,a".encode(encoding) + damage + "\n2,thé\n".encode(encoding))
    assert data.column(path, mark=True) == [None, "thé"]


def test_a_file_cut_within_a_character_has_a_broken_last_row(data):
    assert data.column(data.file("a.csv", "id,text\n1,thé\n2,thé".encode()[:-1]), mark=True) == ["thé", None]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
def test_the_first_accent_may_come_after_megabytes(data, encoding):
    path = data.file("a.csv", f"id,text\n{MEGABYTES}2,café\n".encode(encoding))
    assert data.column(path)[-1] == "café"


@pytest.mark.parametrize("before", [2**18, 2**20 - len("text\n") - 1])
def test_the_first_accent_may_be_deep_in_a_line_or_span_two_blocks(data, before):
    cell = "a" * before + "é"
    assert data.column(data.file("a.csv", f"text\n{cell}\n")) == [cell]


def test_a_limit_reads_the_same_text_as_the_whole_run(data):
    # Alone, the first row would pass for cp1252.
    content = "id,text\n1,można\n" + "2,Przesyłka dotarła szybko i jestem bardzo zadowolona z jakości\n" * 9
    path = data.file("a.csv", content.encode("cp1250"))
    assert data.column(path, limit=1) == data.column(path)[:1] == ["można"]


@pytest.mark.parametrize("between", ["", MEGABYTES], ids=["near", "far"])
@pytest.mark.parametrize(
    ("encoding", "legacy", "utf8"), [("cp1252", "café", "thé"), ("cp1251", "Очень хороший чайник", "Спасибо")]
)
def test_utf8_joined_to_a_legacy_file_is_not_garbled(data, between, encoding, legacy, utf8):
    start = "id,text\n" + f"1,{legacy}\n" * 30 + between
    refusal = data.refusal(data.file("a.csv", start.encode(encoding) + f"2,{utf8}\n".encode()))
    assert "mixes a legacy encoding with UTF-8" in refusal
    assert utf8 in refusal


@pytest.mark.parametrize("text", ["Très bon café", "很好", "Καλό"])
def test_utf8_with_an_early_bad_byte_is_not_taken_for_a_code_page(data, text):
    path = data.file("a.csv", f"id,text\n1,{text}".encode() + b"\xe9\n2,ok\n")
    assert "a.csv line 2: it has bytes that are not utf-8" in data.refusal(path)
    assert data.column(path, mark=True) == [None, "ok"]


def test_a_late_bad_byte_in_utf8_breaks_only_its_row(data):
    path = data.file("a.csv", f"id,text\n1,thé\n{MEGABYTES}".encode() + b"2,caf\xe9\n")
    assert "a.csv line 2203: it has bytes that are not utf-8" in data.refusal(path)
    assert list(data.problems(path)) == [2201]
