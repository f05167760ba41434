"""Other libraries' coupled losses, as they are written there, under a real memory limit."""

import copy
import random

import pytest
import torch
from torch.nn import functional as F

from autoaccum import Accumulator, memory_limit
from tests.integrations.support import RATE, VOCABULARY, build, own_loss, padded, text, tight_limit
from tests.support import assert_matches, gradient, unsplit

transformers = pytest.importorskip("transformers")


def assert_trains_exactly(model, compute_loss, batch, limit):
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    accumulator = Accumulator(model, compute_loss, memory_limit=limit, optimizers=optimizer)
    for _ in range(3):
        expected = unsplit(model, compute_loss, batch)
        optimizer.zero_grad()
        report = accumulator.backward(batch)
        assert report.grad_accum > 1
        assert_matches(report, model, expected)
        assert report.whole_loss
        optimizer.step()


@pytest.mark.parametrize("name", ["CLIPModel", "SiglipModel"])
def test_a_contrastive_loss_inside_the_model_keeps_every_negative(name):
    tower = {
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 3,
        "num_attention_heads": 2,
    }
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    kind = getattr(transformers, name)
    config = kind.config_class(
        text_config=tower | tokens, vision_config=tower | {"image_size": 16, "patch_size": 4}
    )
    model = kind(config).double().train()
    pixels = torch.randn(24, 3, 16, 16, dtype=torch.float64)
    batch = padded(24) | {"pixel_values": pixels, "return_loss": True}
    assert_trains_exactly(model, own_loss, batch, tight_limit(model, batch, share=0.5))


@pytest.mark.parametrize("use_cache", [False, True])
def test_dpo_learns_from_pairs_whose_halves_lie_in_different_micro_batches(use_cache):
    model = build("GPT2LMHeadModel", layers=3, use_cache=use_cache)
    reference = copy.deepcopy(model).requires_grad_(False).eval()

    def log_probs(model, batch):
        logits, following = model(**batch).logits[:, :-1], batch["input_ids"][:, 1:, None]
        tokens = logits.log_softmax(-1).gather(-1, following)[..., 0]
        return (tokens * batch["attention_mask"][:, 1:]).sum(1)

    def dpo(model, batch):
        with torch.no_grad():
            before = log_probs(reference, batch)
        chosen, rejected = (log_probs(model, batch) - before).chunk(2)
        return -F.logsigmoid(0.1 * (chosen - rejected)).mean()

    batch = padded(22)
    assert_trains_exactly(model, dpo, batch, tight_limit(model, batch, dpo, share=0.5))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("reentrant", [False, True])
def test_what_the_models_own_checkpoints_recompute_is_freed(reentrant):
    model, batch = build("GPT2LMHeadModel", use_cache=False), text(12, 48)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    expected, limit = unsplit(model, own_loss, batch), tight_limit(model, batch, share=0.4)
    report = Accumulator(model, reduction="whole", memory_limit=limit).backward(batch)
    assert_matches(report, model, expected, 1e-5)


def test_minilm_trains_on_in_batch_negatives_that_need_four_times_its_memory():
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    model = library.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    model.train()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    criterion = MultipleNegativesRankingLoss(model)

    def compute_loss(model, batch):
        # The model adds its embeddings to the mapping that it is given.
        return criterion([dict(batch["queries"]), dict(batch["passages"])], labels=None)

    rng, words = random.Random(0), ["a", "red", "old", "door", "room", "key", "opens", "lost"]
    passages = [" ".join(rng.choices(words, k=rng.randint(30, 46))) for _ in range(160)]
    queries = [" ".join(passage.split()[:10]) for passage in passages]
    batch = {"queries": model.preprocess(queries), "passages": model.preprocess(passages)}

    with memory_limit("8GiB", model) as memory:
        loss = compute_loss(model, batch)
        loss.backward()
    expected = loss.detach(), gradient(model)
    model.zero_grad()

    report = Accumulator(model, compute_loss, memory_limit=memory.peak // 4).backward(batch)
    assert report.grad_accum > 4
    assert_matches(report, model, expected, 1e-5)
    assert report.whole_loss
