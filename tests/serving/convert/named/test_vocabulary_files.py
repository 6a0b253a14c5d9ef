"""Vocabulary files, as people save them."""

import json
import re

import pytest

from embedding_backend.base.errors import InputError
from embedding_backend.strings.tokens import Tokens
from serving.convert.named.vocabulary_file import read_vocabulary

# Only a newline ends a line, whatever `str.splitlines` thinks; and nothing is normalised.
WORDS = ["[UNK]", "München", "münchen", "Mu\u0308nchen", "a,b", "#1", "007", "x\u2028y\x0c\x85z"]
LINES = "\n".join(WORDS)
IDS = {word: number for number, word in enumerate(WORDS)}


@pytest.fixture
def read(tmp_path):
    def read(content, name="v.txt"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_vocabulary(tmp_path / name).built

    return read


def ids(vocabulary, words):
    return vocabulary.look_up(Tokens.of(words), -9)[0].tolist()


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(("v.txt", LINES.replace("\n", end) + end) for end in ("\n", "\r\n", "\r")),
        ("v.txt", LINES),
        ("v.txt", LINES.replace("\n", "\r\n")),
        ("v.txt", LINES.replace("\n", "\r\n", 2)),
        ("v.txt", LINES + "\n\r\n\n"),
        ("v.json", json.dumps(IDS)),
        ("V.JSON", json.dumps(dict(reversed(IDS.items())), indent=1, ensure_ascii=False)),
        ("v.json", json.dumps({word: float(number) for word, number in IDS.items()})),
        ("v.json", json.dumps(WORDS)),
        ("vocab", "\r\n" + json.dumps(IDS)),
    ],
)
def test_every_way_of_saving_gives_the_same_ids(read, mark, name, text):
    vocabulary = read(mark + text, name)
    assert vocabulary.tokens == len(WORDS)
    assert ids(vocabulary, [*WORDS, "", "7", "München\r"]) == [*IDS.values(), -9, -9, -9]


def test_json_takes_any_token_and_any_64_bit_id(read):
    given = {"": 0, "a\nb": 0, " a\0": -(1 << 63), "\r": (1 << 64) - 1}
    assert ids(read(json.dumps(given), "v.json"), list(given)) == [0, 0, -(1 << 63), -1]


@pytest.mark.parametrize(
    ("text", "words", "warning"),
    [
        ("\n[UNK]\na\n", ["", "[UNK]", "a"], "line 1 of .* is empty, so the empty token has id 0"),
        ("a\n\nb\n", ["a", "", "b"], "line 2 of .* is empty"),
        ("a\nb\n\n", ["a", "b"], "the empty lines at the end of .* are no tokens"),
        ("a \nb\n", ["a ", "b"], "spaces are part of a token in .* 'a ' on line 1"),
        ("a\nb c\n\td", ["a", "b c", "\td"], "spaces are part of a token in .* on line 3"),
        ("w,id\na,0\nb,1", ["w,id", "a,0", "b,1"], "number and separator included: 'a,0'"),
        ('"a"\n"b"\n', ['"a"', '"b"'], "quotes included"),
    ],
)
def test_a_doubtful_line_is_a_token_and_is_warned_of(read, caplog, text, words, warning):
    vocabulary = read(text)
    assert (vocabulary.tokens, ids(vocabulary, words)) == (len(words), list(range(len(words))))
    assert re.search(warning, caplog.text)


def test_a_clean_file_has_no_warning(read, caplog):
    read(LINES + "\n")
    assert not caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("v.txt", "a\né\r\nb\né", "the token 'é' is a duplicate, on lines 2 and 4"),
        ("v.txt", "\ufeffa\nb\na\n", "the token 'a' is a duplicate, on lines 1 and 3"),
        ("v.txt", "a\n\nb\n\nc", "the empty token is a duplicate, on lines 2 and 4"),
        ("v.json", '{"a": 0, "\\u0061": 1}', "the token 'a' is a duplicate, with the ids 0 and 1"),
        ("v.json", '["a", "b", "a"]', "the token 'a' is a duplicate, with the ids 0 and 2"),
        *(("v.txt", text, "it has no tokens") for text in ("", "\ufeff", "\r\n\n")),
        *(("v.json", text, "it has no tokens") for text in ("{}", "[]", "7")),
        ("v.json", '["a", null]', "its list holds None, which is not a string"),
        ("v.txt", "a\nb\rc\n", "line 2 has a carriage return"),
        ("v.txt", "a\t12\nb\t7\n", "its lines have columns"),
        ("v.txt", "a\nMünchen".encode("cp1252"), "line 2 is .*; save the file as UTF-8"),
        *(("v.txt", "a\nb".encode(name), "save it as UTF-8") for name in ("utf-16", "utf-16-le")),
        ("v.json", '{"é": 0}'.encode("cp1252"), "is not UTF-8 text"),
        ("v.json", '{"\\ud800": 0}', "is not UTF-8 text"),
        ("v.json", '{"a": 0,', "not valid JSON"),
        ("v.json", '{"0": "a"}', "the id of '0' is 'a', not a 64-bit integer"),
        *(
            ("v.json", f'{{"a": {value}}}', "not a 64-bit integer")
            for value in ("1.5", "9007199254740993.0", "NaN", "true", "null", '{"b": 1}', 1 << 64)
        ),
    ],
)
def test_a_refusal_names_the_file_and_the_cause(read, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(content, name)
