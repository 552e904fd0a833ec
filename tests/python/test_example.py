import json
import subprocess
import sys
from pathlib import Path

import tokenizers
import transformers
from models import llama

EXAMPLE = Path(__file__).parents[2] / "examples" / "pytorch" / "finetune.py"


def test_it_fine_tunes_on_two_ranks_and_ends_in_a_report_and_an_export(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # two ranks cannot share a GPU
    words = {f"w{number}": number for number in range(96)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(
        tmp_path / "in"
    )
    llama(num_key_value_heads=4).bfloat16().save_pretrained(tmp_path / "in")
    (tmp_path / "text").write_text("w1 w2 w3 w4 w5 " * 100)

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    flags = ["--model", tmp_path / "in", "--steps=10", "--length=16", "--lr=0.01"]
    command = [*torchrun, "--local-addr=127.0.0.1", EXAMPLE, tmp_path / "text", tmp_path / "out"]
    result = subprocess.run([*command, *flags], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr

    log = (tmp_path / "out" / "log.jsonl").read_text().splitlines()
    losses = [json.loads(line)["loss"] for line in log]
    assert len(losses) == 10 and losses[-1] < losses[0] / 4
    assert "gate_up_proj" in (tmp_path / "out" / "report.html").read_text()
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out" / "fp8")
    reread = transformers.AutoTokenizer.from_pretrained(tmp_path / "out" / "fp8")
    prompt = reread("w1 w2 w3", return_tensors="pt").input_ids
    assert tuned(prompt.to(tuned.device)).logits[0].argmax(-1).tolist() == [2, 3, 4]
