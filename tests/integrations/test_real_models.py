"""Models of PyG, PyKEEN and transformers gain one line, and train as their plain twins do."""

import os

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import wholestore as ws

pytestmark = pytest.mark.backends("cpu")

NODES, RELATIONS, WIDTH = 24, 4, 8


@pytest.fixture(scope="module", autouse=True)
def _new_ranks(pool):
    """PyKEEN cannot be imported after TorchRec, two of whose optimizers have one name."""
    pool.close()


def ids(bound, *shape):
    return torch.randint(bound, shape)


def graph():
    return torch.randint(NODES, (2, 60), generator=torch.Generator().manual_seed(0))


def lightgcn():
    """Propagates the whole weight, and penalises the rows that it indexes."""
    from torch_geometric.nn import LightGCN

    def loss(model):
        pairs = ids(NODES, 2, 12)
        scores = model(graph(), pairs).chunk(2)
        return model.recommendation_loss(*scores, node_id=pairs.unique(), lambda_reg=0.1)

    def predict(model):
        return model.get_embedding(graph())

    return LightGCN(NODES, WIDTH, 2), loss, predict


def metapath2vec():
    """Sparse gradients for SparseAdam, and a slice of the weight for each node type."""
    from torch_geometric.nn import MetaPath2Vec

    path = [("a", "to", "b"), ("b", "to", "a")]
    edges = dict(zip(path, (graph(), graph().flip(0)), strict=True))
    model = MetaPath2Vec(edges, WIDTH, path, 4, 3, sparse=True)
    return model, lambda m: m.loss(*m._sample(ids(NODES, 6))), lambda m: m("b", ids(NODES, 5))


def pyg_triples(name):
    """TransE normalises into `weight.data`, and RotatE draws angles into its weight."""
    from torch_geometric import nn as geometric

    def triples():
        return ids(NODES, 9), ids(RELATIONS, 9), ids(NODES, 9)

    model = getattr(geometric, name)(NODES, RELATIONS, WIDTH)
    return model, lambda m: m.loss(*triples()), lambda m: m(*triples())


def pykeen(name, **options):
    """Their initialisers and constraints assign `weight.data`, and they score all rows at once."""
    from pykeen import models
    from pykeen.triples import KGInfo

    known = KGInfo(NODES, RELATIONS, create_inverse_triples=False)
    kind = getattr(models, name)
    model = kind(triples_factory=known, embedding_dim=WIDTH, random_seed=0, **options)

    def pairs():
        return torch.stack([ids(NODES, 9), ids(RELATIONS, 9)], dim=1)

    def loss(model):
        one = model.score_hrt(torch.cat([pairs(), ids(NODES, 9, 1)], dim=1))
        every = nn.functional.cross_entropy(model.score_t(pairs()), ids(NODES, 9))
        return every - one.mean() + model.collect_regularization_term()

    return model, loss, lambda m: m.predict_t(pairs())


def language_model(name, config, **sizes):
    """Each ties its output layer to its tokens, and T5 and BART their two stacks too."""
    import transformers

    special = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    model = getattr(transformers, name)(
        getattr(transformers, config)(vocab_size=NODES, **special, **sizes)
    )

    def run(model):
        tokens = ids(NODES, 3, 6)
        return model(tokens, labels=tokens)

    return model, lambda m: run(m).loss, lambda m: run(m).logits


BERT = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_attention_heads": 2}
BERT |= {"num_hidden_layers": 1, "max_position_embeddings": 8}
GPT2 = {"n_embd": WIDTH, "n_layer": 1, "n_head": 2, "n_positions": 8}
T5 = {"d_model": WIDTH, "d_kv": 4, "d_ff": WIDTH, "num_layers": 1, "num_heads": 2}
BART = {"d_model": WIDTH, "max_position_embeddings": 8, "scale_embedding": True} | {
    f"{stack}_{size}": value
    for stack in ("encoder", "decoder")
    for size, value in (("layers", 1), ("attention_heads", 2), ("ffn_dim", WIDTH))
}
MODELS = {
    "pyg-LightGCN": lightgcn,
    "pyg-MetaPath2Vec": metapath2vec,
    "pyg-TransE": lambda: pyg_triples("TransE"),
    "pyg-RotatE": lambda: pyg_triples("RotatE"),
    "pykeen-DistMult": lambda: pykeen("DistMult"),
    "pykeen-RotatE": lambda: pykeen("RotatE"),
    "pykeen-TransR": lambda: pykeen("TransR", relation_dim=4),
    "pykeen-TransH": lambda: pykeen("TransH"),
    "GPT-2": lambda: language_model("GPT2LMHeadModel", "GPT2Config", **GPT2),
    "BERT": lambda: language_model("BertForMaskedLM", "BertConfig", **BERT),
    "DeBERTa": lambda: language_model(  # takes the whole weight of its relative positions
        "DebertaV2ForMaskedLM",
        "DebertaV2Config",
        relative_attention=True,
        pos_att_type="c2p",
        **BERT,
    ),
    "T5": lambda: language_model(
        "T5ForConditionalGeneration", "T5Config", decoder_start_token_id=0, **T5
    ),
    "BART": lambda: language_model("BartForConditionalGeneration", "BartConfig", **BART),
}


class Loss(nn.Module):
    def __init__(self, model, loss):
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self):
        return self.loss(self.model)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_starts_trains_and_predicts_as_in_torch(comm, tmp_path, name):
    os.environ["PYSTOW_HOME"] = str(tmp_path)  # where importing PyKEEN makes folders

    def run(ours):
        torch.manual_seed(0)
        model, loss, predict = MODELS[name]()
        if ours:
            ws.shard_embeddings(comm, model)
        torch.manual_seed(1)
        for start in ("reset_parameters", "reset_parameters_"):
            getattr(model, start, lambda: None)()
        first = ws.full_state_dict(model)
        parallel = DistributedDataParallel(Loss(model, loss), find_unused_parameters=True)
        sparse = name == "pyg-MetaPath2Vec"
        kind = torch.optim.SparseAdam if sparse else torch.optim.AdamW
        optimizer = kind(model.parameters(), lr=0.05, eps=1e-4)  # which keeps rounding errors small
        torch.manual_seed(2 + comm.rank)
        for _ in range(3):
            optimizer.zero_grad()
            parallel().backward()
            if not sparse:
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            getattr(model, "post_parameter_update", lambda: None)()
        with torch.no_grad():
            predicted = predict(model.eval())
        tables = [n for n, p in model.named_parameters() if hasattr(p, "memory_type")]
        return tables, first, ws.full_state_dict(model), predicted.clone()

    (tables, first, last, predicted), (_, *expected) = run(True), run(False)
    torch.testing.assert_close([first, last, predicted], expected, atol=2e-4, rtol=1e-4)
    assert tables
    if comm.rank == 0:
        assert max((last[table] - first[table]).abs().max() for table in tables) > 0.02


def test_a_module_resets_itself_to_torchs_numbers(comm):
    def reset(ours):
        model = nn.Sequential(
            nn.Embedding(9, 4, padding_idx=2), nn.EmbeddingBag(9, 4, padding_idx=8)
        )
        if ours:
            ws.shard_embeddings(comm, model)
        torch.manual_seed(1)
        for module in model:
            module.reset_parameters()
        return ws.full_state_dict(model)

    torch.testing.assert_close(reset(True), reset(False), atol=0, rtol=0)
