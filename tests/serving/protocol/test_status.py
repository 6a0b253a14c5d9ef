"""What a backend tells its supervisor of a load that failed."""

import pytest

from embedding_backend import FormatError, StoreError
from serving.protocol.status import LoadFailure, reporting_load_failure, take_load_failures


@pytest.mark.parametrize(
    ("error", "cause", "store_fault", "lasting"),
    [
        (StoreError("no answer\nin time"), "no answer", True, False),
        (
            FormatError("the store valkey://a:1 is a name"),
            "the store valkey://a:1 is a name",
            False,
            True,
        ),
        (MemoryError(), "MemoryError", False, False),
    ],
)
def test_an_errors_type_decides_and_not_its_wording(tmp_path, error, cause, store_fault, lasting):
    with pytest.raises(type(error)), reporting_load_failure(tmp_path, 'a"b', 7):
        raise error
    assert take_load_failures(tmp_path, "another model") == []
    assert take_load_failures(tmp_path) == [LoadFailure('a"b', 7, cause, store_fault, lasting)]
    assert not list(tmp_path.iterdir())


def test_a_record_that_cannot_be_written_does_not_hide_the_error(tmp_path):
    with pytest.raises(StoreError), reporting_load_failure(tmp_path / "absent", "m", 1):
        raise StoreError("no answer")


def test_a_record_that_is_damaged_or_has_just_been_taken_is_passed_over(tmp_path):
    (tmp_path / "1.failed").write_text("{")
    (tmp_path / "2.failed").symlink_to("taken")
    assert take_load_failures(tmp_path) == []
