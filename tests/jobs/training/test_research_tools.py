"""What research loops get beside their loss: pictures, unfreezing, averaged weights and predictions."""

import pytest
import torch
from harness import checkpoint
from planted import Net
from research_fit import fit
from torch import nn

import trainer
from trainer.errors import UserError
from trainer.report.pictures import as_picture


def test_images_are_logged_in_the_layouts_that_people_have():
    grey, colour = torch.rand(4, 1, 6, 5), torch.rand(4, 3, 6, 5)
    assert as_picture(grey[:, 0]) == as_picture(list(grey)) == as_picture(grey)
    assert as_picture(colour.permute(0, 2, 3, 1).numpy()) == as_picture(colour)
    assert as_picture(colour[0].permute(1, 2, 0)) == as_picture(colour[0])
    with pytest.raises(UserError, match="1 or 3 channels"):
        as_picture(torch.rand(4, 7, 6, 5))


def test_unfreezing_counts_epochs():
    changed = []

    class Watcher:
        def after_step(self, run):
            changed.append(not torch.equal(run.model.hidden.weight, Net().hidden.weight))

    fit("train.epochs=2", "optimizer.unfreeze=[{match:hidden.*,after_epochs:1}]", hooks=[Watcher()])
    assert changed == [False] * 4 + [True] * 4


def test_an_unfreezing_that_never_comes_is_refused():
    with pytest.raises(UserError, match=r"ends after 4 steps, before hidden\.\* is trained"):
        fit("optimizer.unfreeze=[{match:hidden.*,after_epochs:1}]")


def test_a_hook_can_borrow_the_averaged_weights():
    seen = []

    class Sampler:
        def after_step(self, run):
            with run.evaluating(averaged=True) as model:
                seen.append((model.out.weight.clone(), model.training, torch.is_grad_enabled(), run.device))
            assert run.model.training

    saved = checkpoint(fit("train.ema_decay=0.5", hooks=[Sampler()]).dir)
    assert torch.equal(seen[-1][0], saved["averaged"]["out.weight"]) and seen[-1][1:] == (
        False,
        False,
        torch.device("cpu"),
    )
    assert torch.equal(saved["model"]["out.weight"], checkpoint(fit().dir)["model"]["out.weight"])


@pytest.mark.parametrize("task", [None, lambda model, batch, state: (model(*batch[:2]).square().sum(), len(batch[0]))])
def test_predict_gives_a_model_all_of_its_inputs(task):
    model, rows = nn.Bilinear(2, 3, 2), [(torch.randn(2), torch.randn(3), number % 2) for number in range(5)]
    run = fit(model=model, train=rows, task=task)
    for given in (rows, [row[:2] for row in rows]):
        found = trainer.predict(run.dir, given, overrides=["devices=cpu"])
        for row, (first, second, _) in zip(found, rows, strict=True):
            scores = model(first, second)
            assert row.get("output_1", row.get("probability")) == pytest.approx(
                (scores[0] if task else scores.softmax(0).max()).item(), rel=1e-4
            )


class Masked(nn.Linear):
    def forward(self, inputs, mask=None):
        return super().forward(inputs if mask is None else inputs * mask)


def test_predict_gives_an_optional_input_by_its_name_and_else_warns(capsys):
    model, rows = Masked(3, 1), [{"inputs": torch.randn(3), "mask": torch.tensor([1, 0, 1])} for _ in range(5)]
    run = fit(model=model, train=rows, task=lambda model, batch, state: (model(**batch).sum(), len(batch["mask"])))
    found = trainer.predict(run.dir, rows, overrides=["devices=cpu"])
    assert [row["output"] for row in found] == pytest.approx([model(**row).item() for row in rows], rel=1e-4)
    assert "keeps its default" not in "".join(capsys.readouterr())
    trainer.predict(run.dir, [tuple(row.values()) for row in rows], overrides=["devices=cpu"])
    assert "the model's mask keeps its default" in "".join(capsys.readouterr())
