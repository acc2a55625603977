"""Encoding of class texts: TF-IDF over word stems, or a pretrained text encoder."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

import numpy as np

from zsl_runtime.bundle.manifest import TextEncoderSpec
from zsl_runtime.errors import import_optional
from zsl_runtime.utils.words import STOP_WORDS

# A run of letters, or one Chinese or Japanese character, as those scripts have no spaces.
_WORD_PATTERN = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\d_\u3040-\u30ff\u3400-\u9fff]+")
_COLOR_WORDS = """
beige black blackish blue bluish brown brownish buff chestnut crimson dark golden gray grayish green
greenish grey greyish olive orange pale pink purple red reddish rufous rusty scarlet tan violet
white whitish yellow yellowish"""
COLOR_WORDS = frozenset(_COLOR_WORDS.split())
_FIRST_WORD_WEIGHT = 3
_HALF_WEIGHT_INDEX = 20  # the word at this index has half the weight of the first
_WINDOW_BATCH_SIZE = 16


def tokenize_words(text: str) -> list[str]:
    """Return the lower-case words of `text`, without stop words."""
    words = _WORD_PATTERN.findall(unicodedata.normalize("NFKC", text).lower())
    return [word for word in words if word not in STOP_WORDS]


@lru_cache(maxsize=1 << 16)
def stem_word(word: str) -> str:
    """Return the Porter stem of `word`."""
    from snowballstemmer.porter_stemmer import PorterStemmer

    return PorterStemmer().stemWord(word)  # a stemmer keeps state, so threads cannot share one


def extract_terms(text: str) -> Iterator[tuple[int, str, str]]:
    """Yield (word index, stem, spelling) for each word, and each bigram that a colour starts."""
    words = tokenize_words(text)
    for index, word in enumerate(words):
        yield index, stem_word(word), word
        if index and (color := words[index - 1]) in COLOR_WORDS:
            yield index - 1, f"{stem_word(color)} {stem_word(word)}", f"{color} {word}"


def compute_term_weights(text: str) -> dict[str, float]:
    """Return each term's sublinear term frequency, log(1 + weighted count).

    Early words have more weight, because the start of a description defines its subject.
    """
    counts: dict[str, float] = defaultdict(float)
    for index, term, _ in extract_terms(text):
        counts[term] += _FIRST_WORD_WEIGHT / (1 + index / _HALF_WEIGHT_INDEX)
    return {term: float(np.log1p(count)) for term, count in counts.items()}


class WindowTokenizer:
    """Splits a text into windows of token ids, each with the tokenizer's special tokens.

    tokenizers 1.0 discards the tokens that truncation removes, so windows are built here.

    Args:
        content: The content of a Hugging Face `tokenizer.json`.
        window_length: The maximum number of tokens in a window, special tokens included.
    """

    def __init__(self, content: bytes, window_length: int) -> None:
        tokenizers = import_optional("tokenizers", "text", "A pretrained text encoder")
        config = json.loads(content) | {"padding": None, "truncation": None}
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(config))
        # From 1.0, only a compiled tokenizer encodes. transformers still requires 0.x.
        self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        # Encoding a probe with and without special tokens shows which precede and follow a text.
        probe_ids = self._encode_text("a")
        template_ids = self._tokenizer.encode("a").ids
        start = template_ids.index(probe_ids[0])
        self._prefix = template_ids[:start]
        self._suffix = template_ids[start + len(probe_ids) :]
        self._stride = window_length - len(self._prefix) - len(self._suffix)

    def _encode_text(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def encode_windows(self, text: str) -> list[list[int]]:
        """Return the unpadded windows of `text`. An empty text has one window."""
        ids = self._encode_text(text)
        return [
            self._prefix + ids[start : start + self._stride] + self._suffix
            for start in range(0, max(len(ids), 1), self._stride)
        ]


class TextEncoder:
    """Embeds texts of any length, as a weighted mean of the embeddings of their windows.

    A window's weight is its token count divided by its 1-based index in the text.

    Args:
        spec: The window length and the padding token.
        tokenizer: The content of a Hugging Face `tokenizer.json`.
        embed_windows: Maps int64 token ids and their attention mask, each (n, window), to
            (n, dim) embeddings.
    """

    def __init__(
        self,
        spec: TextEncoderSpec,
        tokenizer: bytes,
        embed_windows: Callable[[np.ndarray, np.ndarray], np.ndarray],
    ) -> None:
        self._tokenizer = WindowTokenizer(tokenizer, spec.window)
        self._spec = spec
        self._embed_windows = embed_windows

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """Return L2-normalised embeddings, (texts, dim)."""
        if self._spec.lowercase:
            texts = [text.lower() for text in texts]
        encodings = [self._tokenizer.encode_windows(text) for text in texts]
        windows = [window for encoding in encodings for window in encoding]
        token_ids = np.full((len(windows), self._spec.window), self._spec.pad_id, np.int64)
        attention_mask = np.zeros_like(token_ids)
        for index, window in enumerate(windows):
            token_ids[index, : len(window)] = window
            attention_mask[index, : len(window)] = 1
        batches = [
            slice(start, start + _WINDOW_BATCH_SIZE)
            for start in range(0, len(windows), _WINDOW_BATCH_SIZE)
        ]
        embeddings = np.concatenate(
            [self._embed_windows(token_ids[batch], attention_mask[batch]) for batch in batches]
        )
        window_indices = np.concatenate([np.arange(len(encoding)) for encoding in encodings])
        weights = (attention_mask.sum(axis=1) / (1 + window_indices))[:, None].astype(np.float32)
        text_starts = np.flatnonzero(window_indices == 0)
        return l2_normalize(np.add.reduceat(weights * l2_normalize(embeddings), text_starts))


def l2_normalize(rows: np.ndarray) -> np.ndarray:
    """Scale each vector along the last axis to unit length. A zero vector stays zero."""
    return rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1e-12)
