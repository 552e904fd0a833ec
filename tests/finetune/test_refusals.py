"""What amaxis-finetune refuses, and the files that it must leave alone."""

import resource
import shutil
from typing import Any

import torch
from harness import VOCABULARY, FinetuneTest, recipe, tiny_model
from safetensors.torch import load_file, save_file


class Configs(FinetuneTest):
    def test_unsupported_options_are_refused_by_name(self) -> None:
        cases: list[tuple[str, Any, str]] = [
            ("model_type", "gemma", "gemma"),
            ("architectures", ["LlamaForSequenceClassification"], "SequenceClassification"),
            ("hidden_act", "gelu", "gelu"),
            ("mlp_bias", True, "not supported"),
            ("attention_dropout", 0.1, "not supported"),
            ("sliding_window", 8, "not supported"),
            ("use_sliding_window", True, "not supported"),
            ("layer_types", ["full_attention", "sliding_attention"], "sliding_attention"),
            ("quantization_config", {"quant_method": "awq"}, "awq"),
            ("auto_map", {"AutoModel": "custom.Model"}, "not supported"),
            ("partial_rotary_factor", 0.5, "not supported"),
            ("dtype", "float64", "float64"),
            ("rope_parameters", {"rope_type": "yarn", "factor": 2.0}, "yarn"),
            ("rope_parameters", {"rope_type": "linear"}, "factor"),
            ("rope_parameters", {"mrope_section": [2, 2, 2]}, "mrope_section"),
            ("rope_scaling", {"type": "linear", "factor": 2.0}, "rope_parameters"),
            ("hidden_size", "48", "whole number"),
            ("vocab_size", None, "whole number"),
            ("num_key_value_heads", 3, "divisor"),
            ("head_dim", 13, "even"),
            ("tie_word_embeddings", "yes", "true or false"),
        ]
        original = (self.model / "config.json").read_text()
        for key, value, word in cases:
            with self.subTest(key=key, value=value):
                (self.model / "config.json").write_text(original)
                self.edit_config(**{key: value})
                self.assert_refused([], "config.json", key, word)

    def test_unknown_keys_are_named_without_their_control_characters(self) -> None:
        self.assertEqual(self.run_program().stderr, "")
        self.edit_config(**{"novelty\x1b[2J": 1})
        result = self.run_program()
        self.assertEqual(result.returncode, 0)
        self.assertIn("novelty\ufffd[2J", result.stderr)

    def test_a_damaged_or_missing_config(self) -> None:
        for text, word in [("{", "not valid JSON"), ("[]", "object"), ("[" * 10**5, "nested")]:
            (self.model / "config.json").write_text(text)
            self.assert_refused([], "config.json", word)
        self.assert_refused(["--model", "."], "config.json", "No such file")
        self.assert_refused(["--model", "owner/name"], "not a folder")

    def test_bad_flags(self) -> None:
        self.assert_refused(["--accumulate", 3], "--accumulate", status=2)
        self.assert_refused(["--lr", "nan"], "--lr", status=2)
        self.assert_refused(["--batch", 10**9], "too large for memory")

    def test_a_mistral_with_layer_types_is_refused(self) -> None:
        self.edit_config(model_type="mistral", architectures=["MistralForCausalLM"])
        self.edit_config(layer_types=["full_attention"] * 2, sliding_window=4)
        self.assert_refused([], "layer_types", "not supported")


class Weights(FinetuneTest):
    def test_bad_tensors_are_refused_by_name(self) -> None:
        path = self.model / "model.safetensors"
        good = {name: tensor.clone() for name, tensor in load_file(path).items()}
        key = "model.layers.1.self_attn.k_proj.weight"
        extra = "model.layers.0.mlp.up_proj.bias"
        for tensors, words in [
            ({name: good[name] for name in good if name != key}, [key, "missing"]),
            ({**good, extra: torch.ones(72)}, [extra, "left over"]),
            ({**good, key: good[key].T.contiguous()}, [key, "[24, 48]", "[48, 24]"]),
            ({**good, key: good[key].to(torch.uint8)}, [key, "u8"]),
        ]:
            with self.subTest(words):
                save_file(tensors, path)
                self.assert_refused([], *words)

    def test_a_tied_head_must_be_the_table(self) -> None:
        self.edit_config(tie_word_embeddings=True)
        self.assert_refused([], "lm_head.weight", "tie_word_embeddings")

    def test_missing_files(self) -> None:
        (self.model / "model.safetensors").unlink()
        self.assert_refused([], "only safetensors")
        tiny_model().save_pretrained(self.model, max_shard_size="20KB")
        shard = next(self.model.glob("model-00002-*"))
        shard.unlink()
        self.assert_refused([], shard.name)


class TokenFiles(FinetuneTest):
    def test_bad_ids_types_and_lengths(self) -> None:
        ids = torch.zeros(100, dtype=torch.int64)
        for tensors, words in [
            ({"tokens": ids.index_fill(0, torch.tensor(7), VOCABULARY)}, "token 7 has id 101"),
            ({"tokens": ids - 1}, "id -1"),
            ({"tokens": ids + 2**32}, "outside the model's vocabulary"),
            ({"tokens": ids.float()}, "expected i32 or i64"),
            ({"tokens": ids.reshape(2, 50)}, "one axis"),
            ({"tokens": ids[:35]}, "at least 36 tokens"),
            ({"ids": ids}, "not a token file"),
        ]:
            with self.subTest(words):
                save_file(tensors, self.folder / "tokens")
                self.assert_refused(["--steps", 1], "--data", words)

    def test_text_and_truncated_files(self) -> None:
        path = self.folder / "tokens"
        for content in (path.read_bytes()[:-5], b"To be, or not to be", b""):
            path.write_bytes(content)
            self.assert_refused([], "--data", "make_tokens.py")


class Outputs(FinetuneTest):
    def test_inputs_are_never_overwritten(self) -> None:
        (self.folder / "link").symlink_to("model")
        shutil.copy(recipe("bf16"), self.folder / "recipe")
        before = self.files()
        self.assert_refused(["--output", "model/"], "--output", "--model")
        self.assert_refused(["--output", "link"], "--output", "--model")
        for log in ("tokens", "recipe", "link/config.json", "model/model.safetensors"):
            self.assert_refused(["--recipe", "recipe", "--log", log], "--log", "input")
        self.assertEqual(self.files(), before)

    def test_a_model_of_links_into_the_output(self) -> None:
        self.output.mkdir()
        weights = self.model / "model.safetensors"
        weights.symlink_to(weights.rename(self.output / weights.name))
        self.assert_refused(["--output", "output"], "also an input")

    def test_an_unusable_output_is_found_before_training(self) -> None:
        self.assert_refused(["--output", "tokens"], "--output", "cannot write")
        self.assert_refused(["--output", "tokens/inside"], "--output", "cannot write")
        self.assert_refused(["--output", "output", "--log", "output/config.json"], "--log")
        (self.output / "tokenizer.json").write_text("{}")
        self.assert_refused(["--output", "output"], "tokenizer.json", "another model")

    def test_a_failure_leaves_the_earlier_output_whole(self) -> None:
        def limit_file_size() -> None:
            resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))

        flags = ["--output", "output", "--steps", 3]
        self.finetune(*flags)
        before = self.files()
        result = self.run_program(*flags, "--seed", 1, preexec_fn=limit_file_size)
        self.assertEqual(result.returncode, 1)
        self.assertIn("File too large", result.stderr)
        self.assertEqual(self.files(), before)

    def test_a_loss_that_is_not_finite_saves_nothing(self) -> None:
        model = tiny_model()
        model.model.norm.weight.data[0] = torch.nan
        model.save_pretrained(self.model)
        self.assert_refused(["--output", "output", "--steps", 1], "not finite")
        self.assertEqual(list(self.output.iterdir()), [])

    def test_other_files_in_the_output_stay(self) -> None:
        self.output.mkdir()
        (self.output / "notes.txt").write_text("mine")
        self.finetune("--output", "output", "--log", "output/log.jsonl")
        copied = {path.name for path in self.model.iterdir()}
        names = {path.name for path in self.output.iterdir()}
        self.assertEqual(names, copied | {"notes.txt", "log.jsonl"})
