import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import wholestore as ws
from support.ranks import gathered
from support.values import generator, random_rows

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


def test_torchrecs_dlrm_reaches_the_same_loss(comm):
    import torchrec
    from torchrec.models.dlrm import DLRM

    from wholestore.integrations.torchrec import EmbeddingBagCollection

    tables = [torchrec.EmbeddingBagConfig(9, 4, f"t_{f}", feature_names=[f]) for f in "abc"]
    theirs, ours = (
        DLRM(kind(tables), 5, [8, 4], [8, 1])
        for kind in (torchrec.EmbeddingBagCollection, EmbeddingBagCollection)
    )
    ours.load_state_dict(theirs.state_dict())
    rows, dense = ws.optim.SGD(ours, lr=0.2), torch.optim.SGD(ours.parameters(), lr=0.2)
    optimizers = torch.optim.SGD(theirs.parameters(), lr=0.2), ws.optim.Combined(dense, rows)
    losses = []
    for model, optimizer in zip(
        map(DistributedDataParallel, (theirs, ours)), optimizers, strict=True
    ):
        for step in range(30):
            seed = 2 * (step % 3) + comm.rank
            logits = model(random_rows(6, 5, seed=seed), batch(seed, "abc")).flatten()
            labels = (random_rows(6, seed=seed + 9) > 0).float()
            loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, labels)
            optimizer.zero_grad(), loss.backward(), optimizer.step()
            losses.append(loss.item())
    assert losses[30:] == pytest.approx(losses[:30], rel=1e-4)
    # What falls is the loss of all ranks together.
    assert sum(gathered(comm, sum(losses[-3:]) - sum(losses[:3]))) < 0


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
