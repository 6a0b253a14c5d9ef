"""The kernels for strings, against TensorFlow's values, scikit-learn and plain Python."""

import contextlib
import hashlib
from dataclasses import replace

import numpy as np
import pytest
from tritonclient.utils import serialize_byte_tensor

from embedding_backend.base.errors import FormatError
from embedding_backend.strings import tokens as tokens_module
from embedding_backend.strings.hashes import NotHexadecimal, hash_tokens
from embedding_backend.strings.tokens import Tokens
from embedding_backend.strings.vocabulary import DuplicateToken, Vocabulary

TEXT = ("München/com.example.app 東京\0\U0001f600" * 40).encode()
EVERY_LENGTH = [TEXT[:length] for length in range(601)]
AWKWARD = ["", " ", "a", "a\0", "\0", "a\nb", "\n", "é", "e\u0301", "\u2028", "x" * 200]


def test_farmhash64_is_tensorflows_at_every_length():
    """The values are from `tf.fingerprint` and `tf.strings.to_hash_bucket_fast` in version 2.22."""
    ids = hash_tokens(Tokens.of(EVERY_LENGTH), "farmhash64", None)
    assert [hex(ids.view(np.uint64)[length]) for length in (0, 3, 7, 16, 32, 64, 128, 129)] == [
        *("0x9ae16a3b2f90404f", "0x7cbfc7558f731fa3", "0x188da315e79d7731", "0xc0fbaa3dee69306a"),
        *("0xd9656aac8f86c933", "0x922ab2ab1d7dd1a", "0xc6973fa53de2d42", "0x11eeb04302ccd01f"),
    ]
    digest = "f57173343dd6c4faafdb72f68d85213d102eb55f5c066ad9ce33919be150233f"
    assert hashlib.sha256(ids.tobytes()).hexdigest() == digest
    words = Tokens.of(["", "Hello", "TensorFlow", "2.x", "München", "com.example.app"])
    buckets = [377723, 184354, 387482, 628455, 185642, 211262]
    assert hash_tokens(words, "farmhash64", 1000003).tolist() == buckets


@pytest.mark.parametrize("buckets", [None, 1, 1000, 1 << 40])
def test_murmur3_is_scikit_learns_at_every_length(buckets):
    murmurhash3_32 = pytest.importorskip("sklearn.utils").murmurhash3_32  # The GPU bundle hides it.
    expected = [murmurhash3_32(t, positive=True) % (buckets or 1 << 32) for t in EVERY_LENGTH]
    assert hash_tokens(Tokens.of(EVERY_LENGTH), "murmur3", buckets).tolist() == expected


def test_hex_is_the_digits_value():
    digits = ["0", "68fd1e64", "68FD1E64", "0x1f", "0X1F", "00ff", "f" * 16, "0x8" + "0" * 15]
    tokens, values = Tokens.of(["", *digits]), [0, *(int(token, 16) for token in digits)]
    assert hash_tokens(tokens, "hex", None).view(np.uint64).tolist() == values
    assert hash_tokens(tokens, "hex", 1000).tolist() == [value % 1000 for value in values]
    for bad in ("0x", "g", "-1", " 1", "1\0", "7.0", "1_0", "0" * 17, "0x0x1", "é"):
        with pytest.raises(NotHexadecimal) as refusal:
            hash_tokens(Tokens.of(["1", bad]), "hex", None)
        assert refusal.value.number == 1


def test_strings_bytes_and_tritons_form_give_the_same_tokens():
    encoded = [token.encode() for token in AWKWARD]
    raw = np.frombuffer(serialize_byte_tensor(np.array(encoded, object)).item(), np.uint8).copy()
    for tokens in (Tokens.of(AWKWARD), Tokens.of(encoded), Tokens.from_prefixed(raw, len(encoded))):
        assert [tokens[number] for number in range(len(tokens))] == encoded
        assert tokens.first_not_utf8() is None
    for data, count in [(raw[:-1], 11), (raw, 10), (raw, 12), (raw[1:], 11), (raw[:3], 1)]:
        with pytest.raises(ValueError, match="bytes are not"):
            Tokens.from_prefixed(data, count)


def test_a_character_may_span_blocks_but_not_tokens(monkeypatch):
    monkeypatch.setattr(tokens_module, "_DECODED_BYTES", 5)
    good = [token.encode() for token in ("東京", "\U0001f600é") * 5]
    assert Tokens.of(good).first_not_utf8() is None
    assert Tokens.of([*good, b"\xc3", b"\xa9"]).first_not_utf8() == len(good)
    assert Tokens.of([*good, b"\xe6\x9d"]).first_not_utf8() == len(good)


@pytest.mark.parametrize("count", [0, 1, 5000])
def test_a_vocabulary_is_a_dict(count):
    rng = np.random.default_rng(count)
    words = list(dict.fromkeys([*AWKWARD[: 1 + count], *(f"w{n}" for n in range(count))]))
    ids = rng.integers(-(1 << 63), (1 << 63) - 1, len(words))
    twin = dict(zip(words, ids.tolist(), strict=True))
    asked = [*words, *AWKWARD, *(f"{word}0" for word in words), *(word[:-1] for word in words)]
    found, absent = Vocabulary.build(Tokens.of(words), ids).look_up(Tokens.of(asked), 7)
    assert found.tolist() == [twin.get(word, 7) for word in asked]
    assert absent == sum(word not in twin for word in asked)


def test_a_duplicate_is_found_however_often_it_repeats():
    words = ["a", "b", *["é"] * 300_000]
    with pytest.raises(DuplicateToken) as found:
        Vocabulary.build(Tokens.of(words), np.arange(len(words)))
    assert (found.value.token.decode(), found.value.first, found.value.second) == ("é", 2, 3)


def test_no_damage_gives_a_wrong_id_or_hides_a_token():
    whole = Vocabulary.build(Tokens.of(AWKWARD), np.arange(len(AWKWARD)))
    asked = Tokens.of([*AWKWARD, *map(str, range(200))])  # These reach every bucket.
    for place in range(len(whole.content)):
        flipped, zeroed = whole.content.copy(), whole.content.copy()
        flipped[place] ^= 1 << place % 8
        zeroed[place:] = 0
        for content in (flipped, zeroed):
            with pytest.raises(FormatError, match="is damaged"):
                replace(whole, content=content).look_up(asked, -1)
        for number, word in enumerate(AWKWARD):
            with contextlib.suppress(FormatError):
                assert replace(whole, content=flipped).look_up(Tokens.of([word]), -1)[0] == number
    other = Vocabulary.build(Tokens.of(AWKWARD[::-1]), np.arange(len(AWKWARD)))
    with pytest.raises(FormatError, match="is damaged"):
        replace(whole, content=other.content).look_up(Tokens.of(["a"]), -1)
