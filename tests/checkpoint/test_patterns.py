"""The index of an option's patterns finds what trying each pattern finds."""

import fnmatch
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from modelkit._modules.patterns import PatternSet, lineage, matches, matches_of


@settings(deadline=None, max_examples=100, derandomize=True)
@given(st.lists(st.text("ab.*?[]!", max_size=5), unique=True), st.lists(st.text("ab.[]")))
def test_the_index_agrees_with_trying_each_pattern(patterns, names):
    index = PatternSet(patterns)
    for name in [*names, *patterns]:
        assert index.matching(name) == [p for p in patterns if matches(p, name)]
        assert index.covering(name) == [
            p for p in patterns if any(matches(p, above) for above in lineage(name))
        ]


def test_classes():
    model = nn.Sequential(nn.Linear(1, 1), nn.ReLU())
    found = matches_of([nn.ReLU, "0", nn.GELU], model.named_modules())
    assert found == {nn.ReLU: [("1", model[1])], "0": [("0", model[0])], nn.GELU: []}
    modules = dict(model.named_modules())
    assert PatternSet([nn.ReLU, nn.Linear]).covering("0.weight", modules) == [nn.Linear]


@pytest.mark.parametrize("form", ["net.l{}.*", "*.l{}.fc", "*.l{}.*", "net.l{}?fc"])
def test_a_name_is_tried_against_few_of_many_globs(form, monkeypatch):
    class Counted:
        def __init__(self, regex):
            self.regex = stock(regex)

        def match(self, name):
            tries.append(name)
            return self.regex.match(name)

    stock, tries, globs = re.compile, [], [form.format(n) for n in range(100, 600)]
    with monkeypatch.context() as patch:
        patch.setattr(re, "compile", Counted)
        index = PatternSet(globs)
    assert index.matching("net.l321.fc") == [form.format(321)]
    assert fnmatch.fnmatchcase("net.l321.fc", form.format(321))
    assert len(tries) == 1
