import json

import pytest
import torch
import transformers
from models import llama, relative_error, states_of, tokens

import amaxis

FAMILIES = {
    "Llama": {},
    "Mistral": {"sliding_window": 4},
    "Gemma2": {"sliding_window": 4, "attn_logit_softcapping": 0.05},
    "GptOss": {"sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 1},
}


def padded(ids, side):
    mask = torch.ones_like(ids)
    mask[0, slice(5) if side == "left" else slice(-5, None)] = 0
    return {"attention_mask": mask}


BATCHES = {
    "plain": lambda ids: {},
    "left": lambda ids: padded(ids, "left"),
    "right": lambda ids: padded(ids, "right"),
    "packed": lambda ids: {
        "position_ids": torch.tensor([[*range(5), *range(7)], [0, *range(11)]]).to(ids)
    },
}


@pytest.mark.parametrize("kind", BATCHES)
@pytest.mark.parametrize("family", FAMILIES)
def test_attention_matches_eagers(family, kind, device):
    ids = tokens(0, device)
    inputs = BATCHES[kind](ids)
    real = inputs.get("attention_mask", torch.ones_like(ids)).bool()
    results = []
    for attention in "amaxis", "eager":
        model = llama(device, attention, family, **FAMILIES[family])
        logits = model(ids, **inputs, use_cache=False).logits[real]
        gradients = torch.autograd.grad(logits.square().sum(), list(model.parameters()))
        results.append([logits, *gradients])
    assert max(relative_error(got, expected) for got, expected in zip(*results, strict=True)) < 1e-4


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["plain", "left"])
@pytest.mark.parametrize("family", ["Llama", "Mistral"])
def test_generation_matches_eagers(family, kind, cache):
    ids = tokens()
    options = {"max_new_tokens": 4, "do_sample": False, "cache_implementation": cache}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    models = (llama("cpu", each, family, **FAMILIES[family]) for each in ("amaxis", "eager"))
    ours, theirs = (each.generate(ids, **BATCHES[kind](ids), **options).logits for each in models)
    assert relative_error(torch.stack(ours), torch.stack(theirs)) < 1e-4


def test_an_encoders_padding_is_followed():
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    ids, results = tokens(), []
    for attention in "amaxis", "eager":
        torch.manual_seed(0)
        config = transformers.BertConfig(vocab_size=96, intermediate_size=32, **sizes)
        model = transformers.AutoModel.from_config(config, attn_implementation=attention).eval()
        results.append(model(ids, **padded(ids, "right")).last_hidden_state)
    assert relative_error(*results) < 1e-5


def test_what_the_kernels_cannot_do_is_refused():
    ids, model = tokens(), llama(attention="amaxis")
    holed = torch.ones_like(ids)
    holed[0, 4] = 0
    prefix = torch.ones(2, 1, 12, 12).tril()
    prefix[..., :3] = 1
    suffix = torch.ones(2, 1, 12, 12).tril()
    suffix[:, :, -3:] = 1
    ones = torch.ones(2, 1, 12, 12, dtype=torch.bool)
    both_ways = ones.tril(2).triu(-2)
    ahead = both_ways, both_ways & (torch.arange(12) < 8), ones.tril(2), ones.triu()
    for mask in holed, prefix.bool(), suffix.bool(), *ahead:
        with pytest.raises(amaxis.Error, match="the mask is not made of"):
            model(ids, attention_mask=mask)
    with pytest.raises(amaxis.Error, match="bias"):
        model(ids, attention_mask=torch.randn(2, 1, 12, 12))
    with pytest.raises(amaxis.Error, match="dropout"):
        llama(attention="amaxis", attention_dropout=0.1).train()(ids)


def train_with_trainer(folder, callbacks, resume=None):
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=6,
        save_steps=3,
        logging_steps=1,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        learning_rate=0.01,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    data = [{"input_ids": row, "labels": row} for row in tokens(shape=(8, 12))]
    model = amaxis.convert(llama(attention="amaxis", tie_word_embeddings=True), "delayed")
    trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=callbacks)
    trainer.train(resume_from_checkpoint=resume)
    return model, [line["loss"] for line in trainer.state.log_history if "loss" in line]


@pytest.mark.parametrize("has_hooks", [True, False])
def test_the_trainer_resumes_bit_identically(has_hooks, tmp_path):
    pytest.importorskip("accelerate")
    from amaxis.trainer import StepHooksCallback

    log = tmp_path / "log"
    callbacks = [StepHooksCallback(log, health_every=2)] if has_hooks else []
    whole, losses = train_with_trainer(tmp_path / "whole", callbacks)
    checkpoint = str(tmp_path / "whole" / "checkpoint-3")
    resumed, _ = train_with_trainer(tmp_path / "resumed", callbacks, checkpoint)
    assert losses[-1] < losses[0]
    assert all(map(torch.equal, resumed.parameters(), whole.parameters()))
    assert states_of(resumed) == states_of(whole)
    if has_hooks:
        assert {state.step for state in states_of(whole).values()} == {6}
        logged = [json.loads(line)["loss"] for line in log.read_text().splitlines()]
        assert logged == pytest.approx(losses, rel=1e-3)


def test_an_export_loads_in_transformers(tmp_path):
    pytest.importorskip("accelerate")
    model = amaxis.convert(llama(tie_word_embeddings=True, num_key_value_heads=4), "delayed")
    report = amaxis.export(model, tmp_path / "fp8")
    assert (report.block_size, len(report.quantized), report.skipped) == (64, 14, [])
    loaded, notes = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "fp8", output_loading_info=True
    )
    assert not any(notes.values())
    expected = amaxis.revert(model)(tokens()).logits
    assert 0 < relative_error(loaded(tokens().to(loaded.device)).logits.cpu(), expected) < 0.05
    with pytest.raises(amaxis.Error, match="replaces no model"):
        amaxis.export(model, tmp_path / "fp8")


def test_the_command_exports_a_converted_models_folder(tmp_path):
    from safetensors import safe_open
    from test_log import command

    amaxis.convert(llama(num_key_value_heads=4)).save_pretrained(tmp_path / "tuned")
    command("export", tmp_path / "tuned", "--output", tmp_path / "fp8")
    with safe_open(tmp_path / "fp8" / "model.safetensors", "pt") as file:
        assert {key.rpartition(".")[2] for key in file.keys()} == {"weight", "weight_scale_inv"}  # noqa: SIM118
