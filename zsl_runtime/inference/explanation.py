"""Ablation of attributes or words, to find those that favour the best class over the second."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from zsl_runtime.backends.head import Head
from zsl_runtime.bundle.class_bank import ClassBank, ClassEntry
from zsl_runtime.bundle.manifest import ClassInfo, DescriptionSource
from zsl_runtime.errors import InputError
from zsl_runtime.results import Ranking

_MAX_ABLATED_TERMS = 48  # those in which the two descriptions differ most
_MAX_REPORTED_TERMS = 5


class Explainer:
    """Ablates one difference between two descriptions at a time, and measures the margin's drop.

    It needs only `entry` and `score`, so it supports every method. A seen class is also explained
    through its description, although its score comes from its training samples.

    Attributes:
        term_names: See `get_term_names`.
    """

    def __init__(self, head: Head, sources: Sequence[DescriptionSource], bank: ClassBank) -> None:
        self._head = head
        self._sources = sources
        self._bank = bank
        self.term_names = get_term_names(sources)
        if not any(self.term_names):
            raise InputError(
                "An explanation names attributes or words, and this model's descriptions have "
                "neither. Train it with an attribute table or a directory of articles."
            )

    def compute_margins(
        self, embeddings: np.ndarray, class_pair: Sequence[int], ablations: Sequence[Sequence[int]]
    ) -> np.ndarray:
        """Return the first class's score minus the second's, (samples, ablations).

        Args:
            embeddings: (samples, embedding_dim).
            class_pair: Two class indices.
            ablations: Sets of term indices. Each is set to the two descriptions' mean in turn.
        """
        descriptions = np.stack([self._bank.classes[index].description for index in class_pair])
        ablated = np.repeat(descriptions[None], len(ablations), axis=0)
        for ablated_pair, terms in zip(ablated, ablations, strict=True):
            ablated_pair[:, terms] = descriptions[:, terms].mean(axis=0)
        ablated = ablated.reshape(-1, descriptions.shape[1])
        info = ClassInfo(name="ablated", seen=False)
        entries = [
            ClassEntry(info, description, rows)
            for description, rows in zip(ablated, self._head.entry(ablated), strict=True)
        ]
        scores = self._head.score(embeddings, ClassBank(entries))
        return scores[:, 0::2] - scores[:, 1::2]

    def explain(
        self, embeddings: np.ndarray, class_pairs: Sequence[Sequence[int]]
    ) -> list[Ranking]:
        """Return, for each sample, the terms whose ablation lowers its margin most.

        Args:
            embeddings: (samples, embedding_dim).
            class_pairs: Each sample's two best classes. With only one, its ranking is empty.
        """
        samples_by_pair = defaultdict(list)
        for sample_index, class_pair in enumerate(class_pairs):
            if len(class_pair) == 2:
                samples_by_pair[tuple(class_pair)].append(sample_index)
        rankings: list[Ranking] = [[] for _ in class_pairs]
        for class_pair, sample_indices in samples_by_pair.items():
            pair_rankings = self._explain_pair(embeddings[sample_indices], class_pair)
            for sample_index, ranking in zip(sample_indices, pair_rankings, strict=True):
                rankings[sample_index] = ranking
        return rankings

    def _explain_pair(self, embeddings: np.ndarray, class_pair: Sequence[int]) -> list[Ranking]:
        best = self._bank.classes[class_pair[0]]
        second = self._bank.classes[class_pair[1]]
        terms = find_differing_terms(self._sources, best, second)[:_MAX_ABLATED_TERMS]
        margins = self.compute_margins(embeddings, class_pair, [[], *([term] for term in terms)])
        is_higher = best.description > second.description
        labels = [
            f"{'more' if is_higher[term] else 'less'} {self.term_names[term]}" for term in terms
        ]
        return [
            [
                (labels[index], float(drops[index]))
                for index in np.argsort(-drops)[:_MAX_REPORTED_TERMS]
                if drops[index] > 0
            ]
            for drops in margins[:, :1] - margins[:, 1:]
        ]


def get_term_names(sources: Sequence[DescriptionSource]) -> list[str]:
    """Return the attribute or word of each dimension of a description, or "" if it has none."""
    return [name for source in sources for name in source.names or [""] * source.dim]


def find_differing_terms(
    sources: Sequence[DescriptionSource], first: ClassEntry, second: ClassEntry
) -> list[int]:
    """Return the indices of the named terms in which two classes differ, largest first."""
    scales = np.concatenate([_compute_term_scales(source) for source in sources])
    differences = np.abs(first.description - second.description) * scales
    are_described = first.info.described and second.info.described
    term_count = np.count_nonzero(differences) if are_described else 0
    return np.argsort(-differences, kind="stable")[:term_count].tolist()


def _compute_term_scales(source: DescriptionSource) -> np.ndarray:
    """Return the factors that make terms comparable: 0 for dimensions that have no name."""
    if source.kind == "attributes":
        return 1 / np.maximum(np.subtract(source.high, source.low), 1e-12)
    return np.full(source.dim, float(source.kind == "tfidf"))
