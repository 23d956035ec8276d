import pytest
import torch

import wholestore as ws
from support.values import everything, generator, random_rows

# TorchRec is imported in the ranks, since it is slow to, and built for one version of torch.
pytestmark = pytest.mark.backends("cpu")


def configs(pooling="SUM"):
    import torchrec

    tables = {"t": (30, ["b", "a"]), "u": (17, ["a"]), "c": (9, [])}
    return [
        torchrec.EmbeddingBagConfig(
            rows, 4, name, feature_names=features, pooling=torchrec.PoolingType[pooling]
        )
        for name, (rows, features) in tables.items()
    ]


def batch(seed, keys=("c", "unused", "a", "b")):
    import torchrec

    lengths = torch.randint(4, (6 * len(keys),), generator=generator(seed))
    values = torch.randint(9, (int(lengths.sum()),), generator=generator(seed))
    weights = random_rows(len(values), seed=seed)
    return torchrec.KeyedJaggedTensor(list(keys), values, weights, lengths)


@pytest.mark.parametrize(("pooling", "weighted"), [("SUM", True), ("SUM", False), ("MEAN", False)])
def test_results_and_state_are_torchrecs(comm, pooling, weighted):
    import torchrec

    from wholestore.integrations.torchrec import EmbeddingBagCollection

    theirs = torchrec.EmbeddingBagCollection(configs(pooling), weighted)
    ours = EmbeddingBagCollection(configs(pooling), weighted, memory_type="distributed")
    first = ours.embedding_bags["t"].weight[:]
    assert 0.9 / 30**0.5 < first.abs().max() <= 1 / 30**0.5
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict(theirs.state_dict())
    found, expected = ours(batch(comm.rank)), theirs(batch(comm.rank))
    assert found.keys() == expected.keys() == ["b", "a@t", "a@u", "c"]
    assert found.length_per_key() == expected.length_per_key()
    torch.testing.assert_close(found.values(), expected.values())
    with pytest.raises(ValueError, match="rank 1: the input has no 'c'"):
        ours(batch(0, ["a", "b", "c"][: 3 - comm.rank]))
    with pytest.raises(ValueError, match="pools by MEAN"):
        EmbeddingBagCollection(configs("MEAN"), True)


def twins(**options):
    import torchrec

    from wholestore.integrations.torchrec import EmbeddingBagCollection

    theirs = torchrec.EmbeddingBagCollection(configs(), True)
    ours = EmbeddingBagCollection(configs(), True, **options)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


@pytest.mark.parametrize("counts", [[2, 2, 2], [1, 3, 2]])
def test_a_deduplicated_batch_reaches_its_samples_and_trains(comm, counts):
    import torchrec

    ours, theirs = twins(device=torch.device("meta"), memory_type="distributed")
    assert ours.device == comm.device
    lengths = torch.randint(1, 4, (sum(counts),), generator=generator(0))
    values = torch.randint(9, (int(lengths.sum()),), generator=generator(1))
    inverse = torch.stack([torch.randint(n, (4,), generator=generator(n)) for n in counts])

    def features(**options):
        given = list("cab"), values, random_rows(len(values)), lengths
        strides = [[count] for count in counts]
        return torchrec.KeyedJaggedTensor(*given, stride_per_key_per_rank=strides, **options)

    optimizers = ws.optim.SGD(ours, lr=0.5), torch.optim.SGD(theirs.parameters(), lr=0.5)
    for _ in range(2):
        results = [
            m(features(inverse_indices=(list("bac"), inverse.flip(0)))) for m in (ours, theirs)
        ]
        torch.testing.assert_close(results[0].values(), results[1].values())
        for result, optimizer in zip(results, optimizers, strict=True):
            optimizer.zero_grad(), result.values().sin().sum().backward(), optimizer.step()
    if len(set(counts)) > 1:
        with pytest.raises(ValueError, match="need inverse_indices"):
            ours(features())
    else:
        torch.testing.assert_close(ours(features()).values(), theirs(features()).values())


def test_a_replaced_bag_is_looked_up_and_a_broken_batch_is_refused_on_all_ranks(comm):
    import torchrec

    ours, theirs = twins(memory_type="distributed")
    ours(batch(0))
    for module, kind in (ours, ws.EmbeddingBag), (theirs, torch.nn.EmbeddingBag):
        rows = random_rows(17, 4, seed=3)
        module.embedding_bags["u"] = kind.from_pretrained(
            rows, mode="sum", include_last_offset=True
        )
    torch.testing.assert_close(ours(batch(1)).values(), theirs(batch(1)).values())

    def with_values(count):
        values, lengths = torch.ones(count).long(), torch.ones(3).long()
        return torchrec.KeyedJaggedTensor(["c", "a", "b"], values, torch.ones(count), lengths)

    for wrong, why in [({}, "not a dict"), *((with_values(n), "add up to 3") for n in (1, 5))]:
        with pytest.raises(ws.WholeStoreError, match=why):
            ours(wrong if comm.rank == 0 else batch(0))


@pytest.mark.ranks(1)
def test_an_optimizer_in_backward_is_refused_since_it_would_never_step(comm):
    from torch.distributed.optim import _apply_optimizer_in_backward
    from torchrec.optim.optimizers import in_backward_optimizer_filter

    ours, theirs = twins()
    with pytest.raises(ws.InvalidTypeError, match="in backward"):
        _apply_optimizer_in_backward(torch.optim.SGD, ours.parameters(), {"lr": 1})
    assert len(list(in_backward_optimizer_filter(ours.named_parameters()))) == 3
    _apply_optimizer_in_backward(torch.optim.SGD, theirs.parameters(), {"lr": 1})
    with pytest.raises(ws.InvalidValueError, match="step its optimizer yourself"):
        ws.shard_embeddings(comm, theirs)


@pytest.mark.parametrize("by_rows", [True, False])
def test_torchrecs_wrappers_of_optimizers_train_as_they_do_there(comm, by_rows):
    from torchrec.optim import clipping, keyed, warmup

    def wrapped(model, kind):
        named = dict(model.named_parameters())
        made = keyed.KeyedOptimizerWrapper(named, lambda parameters: kind(parameters, lr=0.5))
        made = warmup.WarmupOptimizer(made, [warmup.WarmupStage(max_iters=3, value=0.1)], lr=0.5)
        made = clipping.GradientClippingOptimizer(made, clipping.GradientClipping.NORM, 0.3)
        return keyed.CombinedOptimizer([made])

    ours, theirs = twins(memory_type="distributed")
    kind = ws.optim.Adagrad if by_rows else torch.optim.Adagrad
    for model, optimizer, ranks in [
        (ours, wrapped(ours, kind), [comm.rank]),
        (theirs, wrapped(theirs, torch.optim.Adagrad), range(comm.size)),
    ]:
        for step in range(3):
            optimizer.zero_grad()
            for rank in ranks:
                (model(batch(9 * step + rank)).values().square().sum() / len(ranks)).backward()
            optimizer.step()
    for name, bag in theirs.embedding_bags.items():
        torch.testing.assert_close(everything(ours.embedding_bags[name].table), bag.weight)
