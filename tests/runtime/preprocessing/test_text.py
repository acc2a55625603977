"""Splitting a text into token windows, on every supported release of tokenizers."""

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from zsl_runtime.preprocessing.text import WindowTokenizer


@pytest.mark.parametrize(
    ("template", "text", "expected"),
    [
        ("[CLS] $A [SEP]", "", [[1, 2]]),
        ("[CLS] $A [SEP]", "a b", [[1, 3, 4, 2]]),
        ("[CLS] $A [SEP]", "a b b a b", [[1, 3, 4, 2], [1, 4, 3, 2], [1, 4, 2]]),
        ("$A [SEP]", "a b b a", [[3, 4, 4, 2], [3, 2]]),
    ],
)
def test_encode_windows_adds_special_tokens_to_each_window(template, text, expected):
    vocabulary = {"[UNK]": 0, "[CLS]": 1, "[SEP]": 2, "a": 3, "b": 4}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        single=template, special_tokens=[("[CLS]", 1), ("[SEP]", 2)]
    )
    tokenizer.enable_truncation(3)  # settings in tokenizer.json must have no effect
    tokenizer.enable_padding(length=9)
    assert WindowTokenizer(tokenizer.to_str().encode(), 4).encode_windows(text) == expected
