"""Marks are taken out of a script's output wherever the stream is cut, and nothing else is."""

from hypothesis import given
from hypothesis import strategies as st

from fabfile.transport.script import split_marks

PIECES = st.sampled_from([b"\xff", b"\xffmar", b"mark ", b".", b"text\n", None, 0, 255])


@given(st.lists(PIECES), st.integers(1, 20))
def test_any_cut_gives_the_same_bytes_and_numbers(pieces, size):
    def spelled(piece):
        return (
            piece
            if isinstance(piece, bytes)
            else b"\xffmarker %s." % (b"" if piece is None else b"%d" % piece)
        )

    def flat(parts):
        return [each for part in parts for each in (part if isinstance(part, bytes) else [str(part)])]

    stream = b"".join(map(spelled, pieces))
    chunks = (stream[at : at + size] for at in range(0, len(stream), size))
    assert flat(split_marks(chunks, b"marker")) == flat(piece for piece in pieces if piece is not None)
