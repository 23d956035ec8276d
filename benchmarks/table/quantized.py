"""200,000 of 4M rows of 128 numbers, quantized, beside float32 and torch's quantized lookups."""

from collections.abc import Callable, Iterator

import torch

import wholestore as ws
from benchmarks.measure import Result, Scale, id_source, speedup, take_turns

FORMATS = ("int8", "int4", "fp8")
BAG = 20


def run(scale: Scale) -> Iterator[Result]:
    torch.set_num_threads(1)
    with ws.init(device="cpu") as comm:
        table = ws.create_tensor(comm, "chunked", "cpu", torch.float32, [scale.of(4_000_000), 128])
        pattern = torch.randn(1000, 128)
        table.local().view(-1, *pattern.shape).copy_(pattern)
        packed = torch.ops.quantized.embedding_bag_byte_prepack(table.local())
        small = {name: table.quantize(name) for name in FORMATS}
        contenders: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
            **{name: small[name].gather for name in FORMATS},
            "float32": table.gather,
        }
        pair = {"int8": contenders["int8"], "torch": _bags_in(packed, scale.of(200_000), 1)}
        new_ids = id_source("uniform", len(table), scale.of(200_000))
        bag = ws.EmbeddingBag(small["int8"], mode="sum").requires_grad_(False)
        bags = {
            "int8": lambda ids: bag(ids.view(-1, BAG)),
            "torch": _bags_in(packed, scale.of(200_000), BAG),
        }
        ids = new_ids()
        assert torch.allclose(bags["int8"](ids), bags["torch"](ids), atol=1e-4)
        assert torch.allclose(pair["int8"](ids), pair["torch"](ids), atol=1e-6)
        seconds = take_turns(contenders, new_ids, scale.rounds)
        # Apart from the others, since whatever follows torch's lookup runs slower.
        beside_torch = take_turns(pair, new_ids, scale.rounds)
        pooled = take_turns(bags, new_ids, scale.rounds)
    for name in FORMATS:
        target = 1.5 if name == "int8" else None
        yield speedup(f"{name} gather, over float32", seconds, name, "float32", target)
    yield speedup("int8 gather, over torch's quantized lookup", beside_torch, "int8", "torch", 2)
    yield speedup(f"int8 sums of {BAG}, over torch's quantized bag", pooled, "int8", "torch", 1)


def _bags_in(packed: torch.Tensor, count: int, size: int) -> Callable[[torch.Tensor], torch.Tensor]:
    """Bags of one id are how torch's quantized Embedding looks rows up."""
    offsets = torch.arange(0, count, size)
    return lambda ids: torch.ops.quantized.embedding_bag_byte_rowwise_offsets(packed, ids, offsets)
