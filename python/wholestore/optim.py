"""Optimizers for the rows of embeddings."""

from wholestore.nn.optimizers._algorithms import SGD, Adagrad, Adam, AdamW, RMSprop, RowwiseAdagrad
from wholestore.nn.optimizers.clip import clip_grad_norm_
from wholestore.nn.optimizers.combined import Combined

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
