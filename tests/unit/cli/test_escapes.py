import itertools

from ttmodel.cli.escapes import EscapeFilter


def filter_chunks(*chunks):
    escape_filter = EscapeFilter()
    return "".join(map(escape_filter.feed, chunks)) + escape_filter.finish()


def test_the_result_is_the_same_wherever_the_text_is_split():
    text = "a\x1b[1;31mb\x1b]0;title\x07c\x1b]52;c;eA==\x1b\\d\r\n\te\x9b\x08\x1b\x1b[2Jf\x1b"
    for first, second in itertools.combinations_with_replacement(range(len(text)), 2):
        assert filter_chunks(text[:first], text[first:second], text[second:]) == "abcd\n\tef"


def test_an_unterminated_sequence_does_not_block_the_output():
    escape_filter = EscapeFilter()
    assert escape_filter.feed("\x1b]open") == ""
    assert escape_filter.feed("\nnext") == "]open\nnext"
    assert escape_filter.feed("\x1b]" + "x" * 600) == "]" + "x" * 600
