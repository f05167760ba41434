"""What people put into a model to fine-tune it in less memory: 4-bit weights and fused kernels."""

import types

import pytest
import torch

pytest.importorskip("trl")

import peft
import transformers

from tests.integrations import trainers
from tests.integrations.loops import logged_losses, training_arguments
from tests.integrations.support import FLOAT32, build, samples_of, text, tight_limit, trained
from tests.loss.test_hidden_coupling import SwiGLU
from tests.loss.test_opaque import WORDS, Fused
from tests.support import relative_error, weights


def test_qlora_gets_the_stock_trainers_update_and_logs(tmp_path, small_head, caplog):
    pytest.importorskip("bitsandbytes")
    build("LlamaForCausalLM", hidden_size=64, intermediate_size=64, layers=1).save_pretrained(
        saved := tmp_path / "model"
    )

    def qlora(folder, options=None):
        torch.manual_seed(0)
        four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        model = transformers.AutoModelForCausalLM.from_pretrained(
            saved, quantization_config=four_bits, dtype=torch.float32, device_map="cpu"
        )
        assert model.model.layers[0].mlp.up_proj.weight.dtype is torch.uint8
        lora = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False)
        trainer = trainers.sft(folder, options, rows=12, model=peft.get_peft_model(model, lora))
        for parameter in trainer.model.parameters():
            if parameter.requires_grad:  # TRL has made it bf16, in which the update would round.
                parameter.data = parameter.data.float()
        return trainer

    trainers.assert_matches_its_own_run(qlora, tmp_path)
    assert "micro-batches" in caplog.text


def with_kernels_like_ligers(model):
    def gated(self, x):
        return self.down_proj(SwiGLU.apply(self.gate_proj(x), self.up_proj(x)))

    def forward(self, input_ids, attention_mask, labels):
        hidden = self.model(input_ids, attention_mask).last_hidden_state[:, :-1].flatten(0, 1)
        return {"loss": Fused.apply(hidden, self.lm_head.weight, labels[:, 1:].flatten())}

    for layer in model.model.layers:
        layer.mlp.forward = types.MethodType(gated, layer.mlp)
    model.forward = types.MethodType(forward, model)
    return model


def test_kernels_like_ligers_get_the_plain_models_unsplit_update(tmp_path, caplog):
    model, data = build("LlamaForCausalLM", vocab_size=WORDS).float(), text(24)
    data = {name: rows.where(rows < 0, rows % WORDS) for name, rows in data.items()}
    (update, losses), before = trained(model, [data]), weights(model)
    options = {"memory_limit": tight_limit(model, data, share=0.3)}
    args = training_arguments(tmp_path, 12, gradient_accumulation_steps=2)
    trainer = trainers.combined(transformers.Trainer, options)(
        with_kernels_like_ligers(model), args, train_dataset=samples_of(data)
    )
    assert logged_losses(trainer) == pytest.approx(losses, rel=FLOAT32)
    assert relative_error(weights(model) - before, update) <= 10 * FLOAT32
    assert "computed once" in caplog.text
