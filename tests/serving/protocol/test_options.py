"""An option is declared once, and every way of setting it follows that declaration."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Literal

import pytest
from msgspec import Meta

from embedding_backend import InputError
from embedding_backend.base.validation import Positive
from serving.protocol import options
from serving.protocol.options import EngineOptions, ModelOptions, parse_parameters

REQUESTS_PAGE = Path(__file__).parents[3] / "docs/requests.md"


def test_parameters_take_their_declared_types_and_override_the_defaults():
    given = {"cache": "5%", "threads": "3", "cuda_graphs": "FALSE", "eviction": "lru"}
    ignored = {"EXECUTION_ENV_PATH": "x", "log_columns_1": "a b;"}
    assert parse_parameters(given | ignored, threads=8, instances=2) == ModelOptions(
        cache="5%", threads=3, cuda_graphs=False, eviction="lru", instances=2
    )


@pytest.mark.parametrize(
    ("key", "text", "message"),
    [
        (
            "threads",
            "1.0",
            "the parameter threads must be a whole number from 1 to 1,024, not '1.0'",
        ),
        ("max_ids_per_row", "0", "max_ids_per_row must be a whole number above 0, not '0'"),
        ("store_timeout_ms", "2001", "must be a whole number from 1 to 2,000, not '2001'"),
        ("dense_fp16", "yes", "dense_fp16 must be true or false, not 'yes'"),
        ("on_outage", "retry", "on_outage must be fail or default, not 'retry'"),
        ("host_cache", "lots", "host_cache must be bytes"),
        ("threads", "\udcff", "threads must be a whole number"),
        ("threads", "9" * 5000, "threads must be a whole number"),
        ("Threads", "2", "no parameter 'Threads'; did you mean threads?"),
        ("store", "valkey://host", "no parameter 'store'"),
    ],
)
def test_a_bad_parameter_is_named(key, text, message):
    with pytest.raises(InputError, match=message):
        parse_parameters({key: text})


@pytest.mark.parametrize(
    "given", [{"threads": True}, {"threads": "2"}, {"dense_mode": "fast"}, {"dense_fp16": "false"}]
)
def test_arguments_from_python_are_not_converted(given):
    with pytest.raises(InputError, match=f"{next(iter(given))} must be"):
        EngineOptions(**given)


@pytest.mark.parametrize(
    ("annotation", "text", "value"),
    [
        (Positive, "4", 4),
        (bool, "True", True),
        (int | None, "-4", -4),
        (float, "0.25", 0.25),
        (Annotated[int, Meta(ge=0)], "007", 7),
        (Literal["1", "2"], "2", "2"),
    ],
)
def test_a_new_field_is_a_checked_parameter(monkeypatch, annotation, text, value):
    @dataclass(frozen=True)
    class Extended(ModelOptions):
        tiles: annotation = value

    monkeypatch.setattr(options, "ModelOptions", Extended)
    assert repr(parse_parameters({"tiles": text}).tiles) == repr(value)
    with pytest.raises(InputError, match=r"the parameter tiles (must|cannot) be.*'x'"):
        parse_parameters({"tiles": "x"})
    with pytest.raises(InputError, match=r"tiles (must|cannot) be"):
        Extended(tiles=[])


def test_the_manual_names_every_option():
    page = REQUESTS_PAGE.read_text()
    names = {field.name for field in fields(ModelOptions)} - {"instances", "instances_on_gpu"}
    assert [name for name in names if f"`{name}`" not in page] == []
