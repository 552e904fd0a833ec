import copy
import json

import pytest
import torch
from models import (
    FP8_RECIPES,
    WIDTH,
    FeedForward,
    Run,
    assert_same_function,
    batch,
    leaf,
    llama,
    net,
    states_of,
)
from torch import nn

import amaxis


def converted_names(model):
    return {name for name, each in model.named_modules() if isinstance(each, amaxis.nn.Linear)}


def is_fused(module):
    return isinstance(module, amaxis.nn.Layer)


def test_works_in_place_and_shares_the_parameters():
    model = net(None)
    before = dict(model.named_parameters())
    values = copy.deepcopy(before)
    random_state = torch.get_rng_state()
    assert amaxis.convert(model, "delayed") is model
    assert torch.equal(torch.get_rng_state(), random_state)
    assert isinstance(model.blocks[0].mix, amaxis.nn.Linear)
    assert isinstance(model.blocks[0].mix, nn.Linear)
    assert isinstance(model.blocks[0].mlp, FeedForward) and is_fused(model.blocks[0].mlp)
    assert [name for name, _ in model.named_parameters()] == list(before)
    for name, parameter in model.named_parameters():
        assert parameter is before[name] and torch.equal(parameter, values[name])


@pytest.mark.parametrize("recipe", FP8_RECIPES)
def test_every_shipped_recipe_learns_as_the_plain_model_does(recipe, device):
    losses = Run(net(recipe, device)).train(30)
    plain = Run(net("bf16", device)).train(30)
    assert losses != plain
    assert losses[-3] < losses[0] / 2
    assert sum(losses[-6:]) == pytest.approx(sum(plain[-6:]), rel=0.15)


def test_a_recipe_is_a_name_a_path_a_dict_or_a_recipe(tmp_path):
    path = tmp_path / "my recipe.json"
    path.write_text("\ufeff" + json.dumps({"scaling": "rowwise"}))
    for source in "rowwise", path, str(path), {"scaling": "rowwise"}, amaxis.Recipe.load(path):
        layer = amaxis.convert(nn.Linear(4, 4), source)
        assert layer.scaling_state()["linear"].settings["scaling"] == "rowwise"


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [("delayd", "neither a file nor one of .*delayed"), ({"scalng": "current"}, "scalng")],
)
def test_a_bad_recipe_is_named_and_changes_nothing(recipe, cause):
    model = net(None)
    with pytest.raises(amaxis.Error, match=cause):
        amaxis.convert(model, recipe)
    assert not converted_names(model)


def test_overrides_follow_qualified_names():
    overrides = [
        {"layers": "blocks.0.mix", "scaling": "none"},
        {"layers": "blocks.0.mlp.w2", "scaling": "rowwise"},
        {"layers": "blocks.1.mlp.w1", "scaling": "block"},
        {"layers": "blocks.2.mlp.gate_up_proj", "scaling": "mxfp8"},
    ]
    model = net({"scaling": "delayed", "overrides": overrides}, blocks=3)
    Run(model).train(1)
    assert {name: state.settings["scaling"] for name, state in states_of(model).items()} == {
        "blocks.0.mlp.gate_up_proj": "delayed",
        "blocks.0.mlp.w2": "rowwise",
        "blocks.1.mix": "delayed",
        "blocks.1.mlp.w1": "block",
        "blocks.1.mlp.w3": "delayed",
        "blocks.1.mlp.w2": "delayed",
        "blocks.2.mix": "delayed",
        "blocks.2.mlp.gate_up_proj": "mxfp8",
        "blocks.2.mlp.w2": "delayed",
    }


def test_mistakes_are_not_silent():
    with pytest.warns(UserWarning, match="'block.0.mix' matches no Linear"):
        net({"overrides": [{"layers": "block.0.mix", "scaling": "none"}]})
    with pytest.warns(UserWarning, match="found no torch.nn.Linear"):
        amaxis.convert(nn.Conv1d(2, 2, 1))
    with pytest.raises(amaxis.Error, match="exclude: 'mix' matches no"):
        amaxis.convert(net(None), exclude="mix")
    with pytest.raises(amaxis.Error, match="another recipe"):
        amaxis.convert(net("delayed"), "current")
    model = net(None)
    model.blocks[1].mix.forward = model.blocks[1].mix.forward
    with pytest.raises(amaxis.Error, match=r"blocks\.1\.mix.*forward replaced"):
        amaxis.convert(model)
    assert not converted_names(model)


def test_the_head_and_routers_stay_out_unless_they_are_named():
    def model():
        experts = nn.ModuleList([nn.Linear(4, 4)])
        moe = nn.ModuleDict({"gate": nn.Linear(4, 1), "experts": experts})
        parts = {"moe": moe, "router": nn.Linear(4, 2), "gate": nn.Linear(4, 4)}
        return nn.ModuleDict(parts | {"lm_head": nn.Linear(4, 9)})

    usual = {"moe.experts.0", "gate"}
    assert converted_names(amaxis.convert(model())) == usual
    assert converted_names(amaxis.convert(model(), include="lm_head")) == usual | {"lm_head"}
    assert converted_names(amaxis.convert(model(), exclude=["moe"])) == {"gate"}
    overrides = [{"layers": "*router", "scaling": "rowwise"}, {"layers": "moe.*", "margin": 1}]
    assert converted_names(amaxis.convert(model(), {"overrides": overrides})) == usual | {"router"}


def test_tied_weights_stay_tied():
    model = amaxis.convert(llama(tie_word_embeddings=True), include="lm_head")
    assert isinstance(model.lm_head, amaxis.nn.Linear)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert type(amaxis.convert(llama(tie_word_embeddings=True)).lm_head) is nn.Linear


@pytest.mark.parametrize("family", ["Llama", "Qwen3", "Gemma2"])
def test_transformers_mlps_are_fused(family):
    plain = llama(family=family).model.layers[0].mlp
    fused = amaxis.convert(llama(family=family)).model.layers[0].mlp
    assert is_fused(fused)
    x = torch.randn(8, 64)
    assert (fused(x) - plain(x)).norm() < 0.1 * plain(x).norm()
    assert not is_fused(amaxis.convert(llama(family=family), fuse=False).model.layers[0].mlp)


class Scaled(FeedForward):
    def forward(self, x):
        return super().forward(x) * torch.tensor(2.0)


class Ungated(FeedForward):
    def forward(self, x):
        return self.w2(nn.functional.relu(self.w1(x)) * self.w3(x))


class NoisyInTraining(FeedForward):
    def forward(self, x):
        return super().forward(x + torch.rand_like(x) if self.training else x)


class Branching(FeedForward):
    def forward(self, x):
        return super().forward(x) if x.sum() > 0 else x


@pytest.mark.parametrize("kind", [Scaled, Ungated, NoisyInTraining, Branching])
def test_an_mlp_that_computes_something_else_is_not_fused(kind):
    mlp = kind().eval()
    attributes = set(vars(mlp))
    amaxis.convert(mlp)
    assert not is_fused(mlp) and converted_names(mlp) == {"w1", "w2", "w3"}
    assert not mlp.training and set(vars(mlp)) == attributes | {"_amaxis_recipe"}


@pytest.mark.parametrize("apart", [False, True], ids=["neighbours", "apart"])
@pytest.mark.parametrize("frozen", [None, "w1", "w3"])
def test_a_fused_mlp_is_the_mlp_layer_on_the_same_values(apart, frozen, device):
    fused = amaxis.convert(FeedForward(bias=True).to(device))
    if apart:
        fused.w3.weight.data = fused.w3.weight.data.clone()
    if frozen:
        fused.get_submodule(frozen).requires_grad_(False)
    layer = amaxis.nn.Mlp(WIDTH, 48, bias=True, device=device)

    def whole(x):
        values = {"down": fused.w2.weight, "down_bias": fused.w2.bias}
        values["gate_up"] = torch.cat([fused.w1.weight, fused.w3.weight])
        values["gate_up_bias"] = torch.cat([fused.w1.bias, fused.w3.bias])
        return torch.func.functional_call(layer, values, x)

    x = leaf(3, 5, WIDTH, device=device)
    inputs = [x, *(each for each in fused.parameters() if each.requires_grad)]
    assert_same_function(lambda: fused(x), lambda: whole(x), inputs, tolerance=0)


def test_training_is_the_same_wherever_gate_and_up_lie():
    run = Run(net())
    for block in run.model.blocks:
        block.mlp.w3.weight.data = block.mlp.w3.weight.data.clone()
    assert run.train(5) == Run(net()).train(5)


def test_a_hook_on_a_fused_part_is_still_called():
    run = Run(net())
    run.train(1)
    seen = []
    hook = run.model.blocks[0].mlp.w1.register_forward_hook(
        lambda *call: seen.append(call[2].shape)
    )
    run.train(2)
    assert seen == [(16, 48)] * 2
    assert states_of(run.model)["blocks.0.mlp.w1"].step == 2
    hook.remove()
    run.train(1)
    assert states_of(run.model)["blocks.0.mlp.gate_up_proj"].step == 2


def test_revert_gives_back_the_plain_model():
    run = Run(net())
    run.train(2)
    model, plain = amaxis.revert(run.model), net(None)
    plain.load_state_dict(model.state_dict())
    for reverted, original in zip(model.modules(), plain.modules(), strict=True):
        assert type(reverted) is type(original) and set(vars(reverted)) == set(vars(original))
    assert model(batch(0)) == plain(batch(0))
    with pytest.raises(amaxis.Error, match="reverted"):
        run.train(1)
    assert Run(amaxis.convert(model, "current")).train(1)
