"""What EAGLE3 and MTP have in common: successive drafts from every row of a sequence at once."""

from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import DynamicCache


class Head(Protocol):
    def rotary_emb(self, x: Tensor, positions: Tensor, /) -> tuple[Tensor, Tensor]: ...

    def draft(self, embedded: Tensor, hidden: Tensor, /, **attention: Any) -> Tensor:  # noqa: ANN401
        """This draft's hidden state, from that of the one before."""


def drafts(head: Head, features: Tensor, embeddings: Iterable[Tensor]) -> Iterator[Tensor]:
    """The hidden state for each of `embeddings`, `[batch, tokens, hidden]`. A caller may change it in place.

    Row j of the first draft pairs the target's `features` at j with the token at j + 1. Row j of a later one is a
    position further on than the draft before, and sees the first draft's rows up to j and row j of each draft since.
    """
    rows, cache, hidden = torch.arange(features.shape[1]), DynamicCache(), features
    visible = rows <= rows[:, None]
    for depth, embedded in enumerate(embeddings):
        positions = (rows + depth)[None]
        hidden = head.draft(
            embedded,
            hidden,
            position_embeddings=head.rotary_emb(hidden, positions),
            attention_mask=visible[None, None],
            position_ids=positions,
            cache=cache,
        )
        yield hidden
        visible = torch.cat([visible, rows == rows[:, None]], dim=1)
