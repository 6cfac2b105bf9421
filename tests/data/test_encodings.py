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
        ("cp1252", "It’s a naïve little kettle, but for £5 you can’t complain"),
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
    ],
)
def test_a_legacy_encoding_is_read_with_a_warning_that_names_it(data, caplog, encoding, text):
    assert data.column(data.file("a.csv", one_row(text, encoding))) == [text]
    assert f"read as {encoding}, which gives: 1;{text[:10]}" in caplog.text
    assert "input_options.encoding" in caplog.text


@pytest.mark.parametrize("text", ["£5", "it’s", "25°C", "½"])
def test_a_lone_symbol_in_cp1252_is_read_right(data, caplog, text):
    assert data.column(data.file("a.csv", one_row(text, "cp1252"))) == [text]
    assert f"which gives: 1;{text}" in caplog.text


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "naïve"),
        ("cp1254", "Teşekkür ederim, beğendim"),
        ("mac-roman", "Très bon café"),
        ("cp850", "Größe passt nicht"),
    ],
)
def test_a_doubtful_guess_is_shown_and_the_option_overrules_it(data, caplog, encoding, text):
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


def test_the_option_is_followed_even_where_the_bytes_could_be_utf8(data):
    assert data.column(data.file("a.csv", one_row("thé", "utf-8")), encoding="cp1252") == ["thÃ©"]


def test_an_option_that_cannot_be_right_is_named(data):
    assert "Correct input_options.encoding" in data.refusal(data.file("a.csv", "id,text\n1,a\n"), encoding="utf-16")


def test_damage_after_a_utf8_byte_order_mark_breaks_only_its_row(data):
    assert data.column(data.file("a.csv", codecs.BOM_UTF8 + b"id,text\n1,a\xe9\n2,b\n"), mark=True) == [None, "b"]


def test_damaged_utf16_is_refused_until_the_option_names_it(data):
    path = data.file("a.csv", "id,text\n1,a\ud800\n2,thé\n".encode("utf-16", "surrogatepass"))
    assert "input_options.encoding" in data.refusal(path)
    assert data.column(path, mark=True, encoding="utf-16") == [None, "thé"]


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


@pytest.mark.parametrize(
    ("encoding", "legacy", "utf8"), [("cp1252", "café", "thé"), ("cp1251", "Очень хороший чайник", "Спасибо")]
)
def test_utf8_joined_to_a_legacy_file_is_not_garbled(data, encoding, legacy, utf8):
    start, end = ("id,text\n" + f"1,{legacy}\n" * 30).encode(encoding), f"2,{utf8}\n".encode()
    assert "line 2: it has bytes that are not utf-8" in data.refusal(data.file("a.csv", start + end))
    far_apart = data.file("a.csv", start + MEGABYTES.encode() + end)
    assert f"mixes a legacy encoding with UTF-8, as in: 2,{utf8}" in data.refusal(far_apart)


@pytest.mark.parametrize("text", ["Très bon café", "很好", "这个产品的质量很好", "Καλό", "Спасибо", "it’s"])
def test_utf8_with_an_early_bad_byte_is_not_taken_for_a_code_page(data, text):
    path = data.file("a.csv", b"id,text\n1,caf\xe9\n" + f"2,{text}\n".encode())
    assert "a.csv line 2: it has bytes that are not utf-8" in data.refusal(path)
    assert data.column(path, mark=True) == [None, text]


def test_a_late_bad_byte_in_utf8_breaks_only_its_row(data):
    path = data.file("a.csv", f"id,text\n1,thé\n{MEGABYTES}".encode() + b"2,caf\xe9\n")
    assert "a.csv line 2203: it has bytes that are not utf-8" in data.refusal(path)
    assert list(data.problems(path)) == [2201]
