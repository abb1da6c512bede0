import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbmem.model.errors import BadInput
from nbmem.model.sizes import GIB, MIB, format_change, format_size, parse_size

quick = settings(derandomize=True, deadline=None, max_examples=200)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("2GB", 2 * 10**9),
        ("2GiB", 2 * GIB),
        ("2G", 2 * GIB),
        ("2Gi", 2 * GIB),
        (" 1.5 gb ", 15 * 10**8),
        (".5m", MIB // 2),
        ("4096", 4096),
        ("80%", 800),
    ],
)
def test_sizes_are_read_as_people_type_them(text, size):
    assert parse_size(text).of(1000) == size


@pytest.mark.parametrize("text", ["", "GB", "-1G", "0", "101%", "1,5GB", "2 gigs", "nan", "1e999"])
def test_other_text_is_refused_by_name(text):
    with pytest.raises(BadInput, match=f"'{text}'"):
        parse_size(text)


@quick
@given(st.text() | st.from_regex(r"[\d.]{0,25} ?[kKMgGt%]?i?[bB]?", fullmatch=True))
def test_any_text_is_a_size_or_bad_input(text):
    try:
        assert parse_size(text).of(GIB) >= 0
    except BadInput as error:
        assert len(str(error).splitlines()) == 1


@quick
@given(st.integers(10 * 1024, 1 << 49))
def test_a_size_that_nbmem_shows_can_be_typed_back(size):
    assert parse_size(format_size(size)).of(0) == pytest.approx(size, rel=0.051)


def test_sizes_read_well():
    sizes = [None, 0, 5 * MIB // 2, 763 * MIB, GIB - 1, 2 * GIB]
    shown = ["unknown", "0 B", "2.5 MiB", "763 MiB", "1.0 GiB", "2.0 GiB"]
    assert [format_size(size) for size in sizes] == shown
    assert [format_change(size) for size in (100, -20 * MIB, GIB)] == ["0", "−20 MiB", "+1.0 GiB"]
