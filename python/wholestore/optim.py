"""Optimizers for the rows of embeddings."""

from wholestore.embedding._optimizers import SGD, Adagrad, Adam, AdamW, RMSprop, RowwiseAdagrad
from wholestore.embedding.clip import clip_grad_norm_
from wholestore.embedding.combined import Combined

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Combined",
    "RMSprop",
    "RowwiseAdagrad",
    "clip_grad_norm_",
]
