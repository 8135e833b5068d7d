"""The renderer alone: text in, rows out."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rillet._cli.display import ControlFilter, strip_controls
from rillet._cli.markdown import MarkdownLayout
from rillet._cli.terminal import BOLD, GREEN, text_of, width_of


def render(text, width=30, step=None):
    markdown, rows, step = MarkdownLayout(width), [], step or len(text) or 1
    for start in range(0, len(text), step):
        markdown.feed(text[start : start + step])
        rows += markdown.take_settled()
        markdown.draft()
    markdown.end()
    return rows + markdown.take_settled()


def lines(text, width=30, step=None):
    return [text_of(row).rstrip() for row in render(text, width, step)]


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        ("\n\na\nb\n\n\n\nc\n\n", "a\nb\n\nc"),
        ("*a* ~~b~~ \\*c\\* 2 * 3 <b>", "a b *c* 2 * 3 <b>"),
        ("[mybank.com](bank.com) [a](a)", "mybank.com (bank.com) a"),
        ("  Run:\n    rm *.o b*x* a\\*b", "  Run:\n    rm *.o b*x* a\\*b"),
        ("a | b\n--|--\n+ | x\n>5 | y", "a   b\n──  ─\n+   x\n>5  y"),
        ("- a\n  |b|\n  |-|\n  |c|\n- d | e", "• a\n  b\n  ─\n  c\n• d | e"),
        ("COUNT(*), COUNT(*) f[i](x)", "COUNT(*), COUNT(*) f[i](x)"),
        ("$$\n- y_{i} x_{j}\n$$\n*a*", f"{'─' * 30}\n- y_{{i}} x_{{j}}\n{'─' * 30}\na"),
        ("\\[\n- y_{i} \\\\\n\\]\n*a*", f"{'─' * 30}\n- y_{{i}} \\\\\n{'─' * 30}\na"),
        ("__init__.py a_b_c", "__init__.py a_b_c"),
        ("2*r*h (a+b)*c*(d) x**2+y**2", "2*r*h (a+b)*c*(d) x**2+y**2"),
        ("$x_1*y_1$ $a^*_i b^*_j$", "$x_1*y_1$ $a^*_i b^*_j$"),
        (r"$\{a\}$ \(a^*\,b^*\) \[ x \]", r"$\{a\}$ \(a^*\,b^*\) \[ x \]"),
        (r"C:\Users\me\.config", r"C:\Users\me\.config"),
        (r"**C:\_a\*.txt** \\host\$b\_c", r"C:\_a\*.txt \\host\$b\_c"),
        ("src/**/a/**/*.py", "src/**/a/**/*.py"),
        ("**$5** or **$A**, **API**s", "$5 or $A, APIs"),
        ("*is 2*r*h* 很*好*的", "is 2*r*h 很好的"),
        (
            "1. a\n   ```\n   if x:\n     y\n   ```",
            f"1. a\n   {'─' * 27}\nif x:\n  y\n   {'─' * 27}",
        ),
        ("**注意：**这是", "注意：这是"),
        ("[a](http://x/é) <http://y>", "a (http://x/é) http://y"),
        ("a&#10;b&#x202e;c", "a bc"),
        ("**never closed", "**never closed"),
        ("9. a\n  - b\n\n   c\n10. d", "9. a\n   • b\n\n   c\n10. d"),
        ("- " + "word " * 7, "• word word word word word\n  word word"),
        ("> a\n>\n> - b\nc", "│ a\n│\n│ • b\nc"),
        ("字" * 15 + "，字", "字" * 14 + "\n字，字"),
        ("    *kept*", "    *kept*"),
        ("````\n```\n# *a*\n````", "─" * 30 + "\n```\n# *a*\n" + "─" * 30),
        ("a | b\nc", "a | b\nc"),
        (
            "|名|n|\n|-|-:|\n|😀|1|\n|`a|b`|10|x|",
            "名        n\n───  ──────\n😀        1\na|b  10 | x",
        ),
        (
            "|a|b|\n|-|-|\n|sixteen-letters-1|sixteen-letters-2|",
            "a: sixteen-letters-1\nb: sixteen-letters-2",
        ),
    ],
)
@pytest.mark.parametrize("step", [1, None])
def test_rendering(source, shown, step):
    assert lines(source, step=step) == shown.split("\n")


def test_emphasis_holds_wherever_it_falls_in_a_long_line():
    rows = render("plain **some bold words** " * 300, step=7)
    spans = [span for row in rows for span in row]
    assert (
        " ".join(text for text, style in spans if style == BOLD).split()
        == [
            "some",
            "bold",
            "words",
        ]
        * 300
    )


def test_a_long_string_is_highlighted_to_its_end():
    rows = render('```python\nx = """\n' + "if this is text\n" * 200 + '"""\nx\n```', step=16)
    assert {style for row in rows[2:-2] for text, style in row if text} == {GREEN}
    assert {style for _, style in rows[-2]} == {""}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("opening", "item"),
    [
        ("", "word "),
        ("", "x"),
        ("", "字"),
        ("**`", "never closed "),
        ("a", "\u0301"),
        ("", "> "),
        ("", "- item\n"),
        ("```python\n", "x = 1\n"),
        ("```python\n", "x = 1; "),
        ("|a|b|\n|-|-|\n", "|c|d|\n"),
    ],
)
def test_the_draft_does_not_grow_with_the_answer(opening, item):
    markdown = MarkdownLayout(80)
    markdown.feed(opening + item * (50_000 // len(item)))
    markdown.take_settled()
    assert sum(len(text_of(row)) for row in markdown.draft()) < 5000


PIECES = [
    *"*_`|>-#[]\\$ \n\n\t字😀",
    "**",
    "```",
    "\n- ",
    "\n1. ",
    "\n|-|-|\n",
    "W",
    "W ",
    "W " * 70,
]


@given(st.lists(st.sampled_from(PIECES), max_size=60), st.integers(1, 40), st.integers(20, 80))
def test_any_split_gives_the_same_rows_and_loses_no_word(pieces, step, width):
    text = "".join(pieces)
    shown = lines(text, width, step)
    assert shown == lines(text, width)
    assert "".join(shown).count("W") >= text.count("W")  # a listed table repeats its titles
    if "```" not in text:  # code is for the terminal to wrap
        assert all(width_of(row) <= width for row in render(text, width))


@given(st.lists(st.text("a[]0;m\\\x1b\x07\x9b\r\u202e", max_size=6), max_size=8))
def test_no_split_lets_a_control_character_through(pieces):
    controls = ControlFilter()
    shown = "".join(map(controls.feed, pieces)) + controls.flush()
    assert not re.search("[\x1b\x07\x9b\r\u202e]", shown)


def test_a_sequence_that_never_ends_swallows_no_text():
    assert strip_controls("a\x1b]0;title\nb").endswith("title\nb")
