"""Models of Hugging Face's transformers whose large embeddings are tables, and never held whole."""

from wholestore.integrations.transformers.loading import from_pretrained
from wholestore.integrations.transformers.saving import save_pretrained
from wholestore.integrations.transformers.trainer import Trainer, load_checkpoint

__all__ = ["Trainer", "from_pretrained", "load_checkpoint", "save_pretrained"]
