"""What each context compares, and what the layout is, by plain operations on bytes."""

import functools
import math
import re

from fastweight._recall.contexts import Names, Ngram, Shape, Word, Words

WORD = rb"[\w\x80-\xff][\w\x80-\xdf]*"
BLANKS = b" \t\r"


def text_of(last, vocabulary):
    return b"".join(b"\n" if token < 0 else vocabulary[token][:31] for token in last)


@functools.singledispatch
def value_of(context, last, vocabulary):
    """What is equal wherever it matches, given the marked tokens that it can depend on."""
    raise NotImplementedError


@value_of.register(Ngram)
def _(context, last, vocabulary):
    return [max(token, ~token) for token in last]


@value_of.register(Word)
def _(context, last, vocabulary):
    spelled = b"".join((token >= 0 and vocabulary[token]) or b" " for token in last)
    return re.split(rb"\W", spelled)[-1] or max(last[-1], ~last[-1])


@value_of.register(Words)
def _(context, last, vocabulary):
    text = Text(text_of(last, vocabulary))
    two = text.word(1).lower(), text.word(2).lower()
    return text.choose(two, (text.first_word_above, shape(text.part(*text.above))), two[0])


@value_of.register(Names)
def _(context, last, vocabulary):
    text = Text(text_of(last, vocabulary))
    parts = re.findall(rb"[A-Z]+[^A-Z_]*_?|[^A-Z_]+_?|_", text.words[-1][0] if text.words else b"_")
    part = text.part(len(text.bytes) - len(parts[-1]), None).lower()
    call = max(last[-1], ~last[-1]), text.to_bracket[-1:], Text(text.to_bracket).word(1).lower()
    return text.choose(part, (text.first_word_above, text.word(1).lower()), call)


@value_of.register(Shape)
def _(context, last, vocabulary):
    text = Text(text_of(last, vocabulary))
    marks = [0] * 9 + [each.start() for each in re.finditer(WORD + rb"|[^ \t\r]", text.bytes)]
    return text.choose(text.word(1), *(shape(text.part(marks[-x], None)) for x in (9, 6)))


def shape(text):
    return re.sub(WORD, b"a", text)


def indentation(line):
    return len(line) - len(line.lstrip(BLANKS))


class Text:
    def __init__(self, text):
        self.bytes, self.words = text, list(re.finditer(WORD, text))
        before, _, self.line = text.rpartition(b"\n")
        before = before.rstrip(BLANKS + b"\n")
        self.above = before.rfind(b"\n") + 1, len(before)
        self.in_word = bool(re.match(WORD, text[-1:]))
        self.begins_line = not self.line.strip(BLANKS)
        still_open = []
        for bracket in re.finditer(rb"([(\[{])|[)\]}]", text):
            still_open = [*still_open, bracket.end()] if bracket[1] else still_open[:-1]
        self.to_bracket = text[: max(still_open, default=0)]

    def choose(self, in_word, at_a_line, elsewhere):
        place = 0 if self.in_word else 1 if self.begins_line else 2
        return place, (in_word, at_a_line, elsewhere)[place]

    def part(self, start, stop):
        """One that touches the beginning may be cut short, and counts as empty."""
        return self.bytes[start:stop].replace(b"\0", b"") if start else b""

    def word(self, back):
        return self.part(*self.words[-back].span()) if len(self.words) >= back else b""

    @property
    def first_word_above(self):
        found = re.compile(WORD + rb"|[^ \t\r]").search(self.bytes, *self.above)
        return self.part(*found.span()) if found else b""

    def layout(self):
        lines = self.line, self.bytes[slice(*self.above)]
        column, width = (min(len(line), 160) for line in lines)
        return [
            *(column / 40, width / 40, math.tanh((column - width) / 10)),
            *(min(indentation(line), 32) / 8 for line in lines),
            *(self.to_bracket.endswith(each) for each in (b"(", b"[", b"{")),
            *(self.line.count(each) % 2 for each in (b'"', b"'")),
            *(self.in_word, self.begins_line),
        ]
