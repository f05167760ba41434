"""A row is cut with its own images or audio clips."""

import pytest
import torch

from autoaccum import Accumulator
from tests.integrations.support import FLOAT32, VOCABULARY, own_loss, tight_limit
from tests.support import assert_matches, unsplit

transformers = pytest.importorskip("transformers")

IMAGE, START = VOCABULARY - 1, VOCABULARY - 2
TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "bos_token_id": 1,
    "eos_token_id": 1,
}


def rows_with(placeholders, lead=()):
    """`placeholders` has, for each row, the tokens of each of its images."""
    rows = [
        torch.tensor(
            [3, *(token for n in own for token in (*lead, *[IMAGE] * n)), *range(4, 8 + 3 * index)]
        )
        for index, own in enumerate(placeholders)
    ]
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    labels = tokens.masked_fill((tokens == 0) | (tokens >= START), -100)
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": labels}


def llava(images):
    vision = transformers.CLIPVisionConfig(
        hidden_size=8,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        image_size=8,
        patch_size=4,
    )
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=transformers.LlamaConfig(**TEXT), image_token_index=IMAGE
    )
    pixels = torch.randn(sum(images), 3, 8, 8, dtype=torch.float64)
    batch = rows_with([[4] * count for count in images]) | {"pixel_values": pixels}
    return transformers.LlavaForConditionalGeneration(config).double(), batch


def qwen(images):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    config = transformers.Qwen2VLConfig(
        text_config=TEXT | {"rope_parameters": rope},
        vision_config={
            "depth": 1,
            "embed_dim": 8,
            "hidden_size": 16,
            "num_heads": 2,
            "patch_size": 2,
        },
        image_token_id=IMAGE,
        vision_start_token_id=START,
    )
    return transformers.Qwen2VLForConditionalGeneration(config).double(), with_grids(images)


def qwen3(images):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    vision = {"depth": 2, "hidden_size": 8, "intermediate_size": 16, "num_heads": 2}
    vision |= {"patch_size": 2, "out_hidden_size": 16, "num_position_embeddings": 16}
    config = transformers.Qwen3VLConfig(
        text_config=TEXT | {"rope_parameters": rope, "head_dim": 8},
        vision_config=vision | {"deepstack_visual_indexes": [0]},
        image_token_id=IMAGE,
        vision_start_token_id=START,
    )
    return transformers.Qwen3VLForConditionalGeneration(config).double(), with_grids(images)


def with_grids(images):
    grids = [[(1, 2 * (1 + (row + i) % 3), 4) for i in range(n)] for row, n in enumerate(images)]
    batch = rows_with([[h * w // 4 for _, h, w in own] for own in grids], [START])
    grid = torch.tensor([one for own in grids for one in own])
    pixels = torch.randn(int(grid.prod(1).sum()), 3 * 2 * 2 * 2, dtype=torch.float64)
    kinds = (batch["input_ids"] == IMAGE).int()
    return batch | {"pixel_values": pixels, "image_grid_thw": grid, "mm_token_type_ids": kinds}


@pytest.mark.parametrize(
    ("grad_accum", "images"), [(4, [1, 2, 0, 0, 3, 1, 1, 1]), ("auto", [0, 2, 1, 1, 0, 0, 3, 1])]
)
@pytest.mark.parametrize("make", [llava, qwen])
@pytest.mark.usefixtures("small_overhead")
def test_each_row_keeps_its_images(make, images, grad_accum):
    model, batch = make(images)
    limit = tight_limit(model, batch, share=0.7) if grad_accum == "auto" else None
    report = Accumulator(model, grad_accum=grad_accum, memory_limit=limit).backward(batch)
    assert_matches(report, model, unsplit(model, own_loss, batch), FLOAT32)
    assert report.grad_accum > 1 and not report.whole_loss


@pytest.mark.parametrize("reduction", [None, "mean"])
def test_qwen3_vl_gets_the_unsplit_gradient_from_its_own_loss(reduction):
    model, batch = qwen3([1, 2, 0, 0, 3, 1, 1, 1])
    expected = unsplit(model, own_loss, batch)
    report = Accumulator(model, grad_accum=4, reduction=reduction).backward(batch)
    assert_matches(report, model, expected, FLOAT32)
    assert report.grad_accum == 4


def qwen_audio(clips):
    audio = {"num_mel_bins": 4, "d_model": 8, "encoder_ffn_dim": 8, "max_source_positions": 10}
    config = transformers.Qwen2AudioConfig(
        audio_config=audio | {"encoder_layers": 1, "encoder_attention_heads": 2},
        text_config=TEXT | {"model_type": "qwen2"},
        audio_token_index=IMAGE,
    )
    tokens = [[2 + (row + i) % 4 for i in range(n)] for row, n in enumerate(clips)]
    frames = torch.tensor([4 * count for own in tokens for count in own])  # Four make a token.
    batch = rows_with(tokens, [START]) | {
        "input_features": torch.randn(len(frames), 4, 20, dtype=torch.float64),
        "feature_attention_mask": (torch.arange(20) < frames[:, None]).long(),
    }
    return transformers.Qwen2AudioForConditionalGeneration(config).double(), batch


@pytest.mark.parametrize("clips", [[1, 2, 0, 0, 3, 1, 1, 1], [0, 2, 1, 1, 0, 0, 3, 1]], ids=str)
@pytest.mark.parametrize("grad_accum", [4, "auto"])
@pytest.mark.usefixtures("small_overhead")
def test_each_row_keeps_its_audio_clips(clips, grad_accum):
    model, batch = qwen_audio(clips)
    limit = tight_limit(model, batch, share=0.7) if grad_accum == "auto" else None
    accumulator = Accumulator(model, grad_accum=grad_accum, memory_limit=limit)
    report = accumulator.backward(batch)
    assert_matches(report, model, unsplit(model, own_loss, batch), FLOAT32)
    assert report.grad_accum > 1 and not report.whole_loss
    assert bool(accumulator.state_dict()["training"]["grouping"]["widest"]) == bool(limit)
