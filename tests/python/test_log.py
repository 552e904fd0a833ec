import json
import math
import shutil
import subprocess

import pytest
import torch
from models import Run, batch, net, states_of
from torch.distributed.checkpoint.state_dict import get_state_dict

import amaxis


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def command(*arguments):
    program = shutil.which("amaxis")
    assert program, "the amaxis command is not on PATH"
    result = subprocess.run([program, *arguments], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_log_has_the_losses_and_the_commands_read_it(device, tmp_path):
    run, log = Run(net(device=device)), tmp_path / "run.jsonl"
    run.hooks.log_to(log, health_every=2)
    losses = run.train(4)
    run.hooks.log_validation_loss(0.5)
    assert losses == Run(net(device=device)).train(4)

    *steps, last = lines_of(log)
    assert [line["loss"] for line in steps] == pytest.approx(losses)
    assert [line["gradient_norm"] for line in steps] == pytest.approx(run.norms)
    assert [line["step"] for line in steps if "health" in line] == [2, 4]
    assert len(steps[1]["health"]) == 2 * 3 * 3 and last == {"validation_loss": 0.5}
    command("report", log, "--output", tmp_path / "report.html")
    assert "blocks.1.mlp.gate_up_proj" in (tmp_path / "report.html").read_text()
    assert command("advise", log)


def test_microbatches_are_averaged_and_evaluation_is_left_out(tmp_path):
    run = Run(net())
    run.hooks.log_to(tmp_path / "log")
    losses = [run.model(batch(step)) for step in range(3)]
    sum(losses).backward()
    with torch.no_grad():
        run.model(100 * batch(0))
    run.hooks.step(run.optimizer)
    assert lines_of(tmp_path / "log")[0]["loss"] == pytest.approx(sum(losses).item() / 3)


def test_a_loss_that_the_model_does_not_return_is_given_or_left_out(tmp_path):
    model, log = net().blocks[0], tmp_path / "log"
    hooks, optimizer = amaxis.StepHooks(model), torch.optim.SGD(model.parameters(), lr=0.01)
    hooks.log_to(log, health_every=1)
    for given in 2.5, None, None:
        model(batch(0)).square().mean().backward()
        hooks.step(optimizer, loss=given)
    assert [line.get("loss") for line in lines_of(log)] == [2.5, None, None]
    command("report", log, "--output", tmp_path / "report.html")
    assert "<td>not finite" not in (tmp_path / "report.html").read_text()
    assert "not finite" not in command("advise", log)


def test_a_skipped_step_is_marked(tmp_path):
    run = Run(net())
    run.hooks.log_to(tmp_path / "log")
    (run.model(batch(0)) * math.nan).backward()
    run.hooks.step(run.optimizer)
    assert lines_of(tmp_path / "log")[0]["skipped"]


def test_a_resumed_run_goes_on_in_the_same_log(tmp_path):
    first, log = Run(net()), tmp_path / "log"
    first.hooks.log_to(log, health_every=3)
    first.train(4)
    saved = {key: each.clone() for key, each in first.model.state_dict().items()}
    first.train(1)
    second = Run(net())
    second.hooks.log_to(log, health_every=3)
    second.model.load_state_dict(saved)
    second.train(3)
    assert [line["step"] for line in lines_of(log)] == [1, 2, 3, 4, 5, 6, 7]
    assert [line["step"] for line in lines_of(log) if "health" in line] == [3, 6]


def test_a_bad_path_is_refused_at_once(tmp_path):
    run = Run(net())
    with pytest.raises(FileNotFoundError):
        run.hooks.log_to(tmp_path / "absent" / "log")
    assert run.train(1)


def test_a_run_without_scaling_state_names_its_step(tmp_path):
    for step in None, 2:
        run = Run(net("bf16"))
        run.hooks.log_to(tmp_path / "log", step=step)
        run.train(3)
    assert [line["step"] for line in lines_of(tmp_path / "log")] == [1, 2, 3, 4, 5]


def test_making_an_optimizers_state_is_no_step(tmp_path):
    run = Run(net())
    run.hooks.attach(run.optimizer).log_to(tmp_path / "log")
    get_state_dict(run.model, run.optimizer)
    assert run.optimizer.state and not lines_of(tmp_path / "log") and not states_of(run.model)
