import io
import sys
import warnings

import numpy as np
import pytest
import torch
from helpers import confounded_rows
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pyro_invariance as inv
from pyro_invariance.training.recurrences import differentiable_recurrences


def trainer(**settings):
    return inv.Trainer(progress=False, **settings)


def pictures(n=600):
    """The brightness has the effect 2, and w is a control."""
    a, h, w, e = torch.randn(4, n)
    x = a + h
    return x[:, None, None, None] + torch.randn(n, 1, 6, 6) / 10, 2 * x + 2 * h + 3 * w + e / 2, a, w


def convolution():
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())


class TwoArguments(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = convolution(), nn.Linear(3, 1)

    def forward(self, image, controls):
        return self.head(torch.cat([self.body(image), controls], 1))


def frozen(module):
    return module.requires_grad_(False)


def with_frozen_body():
    network = TwoArguments()
    frozen(network.body)
    return network


FITS = {
    "beside": lambda *rows: trainer(goal="causal").fit(nn.Sequential(convolution(), nn.Linear(2, 1)), *rows),
    "second argument": lambda *rows: trainer(goal="causal").fit(TwoArguments(), *rows),
    "frozen": lambda *rows: trainer(goal="causal").fit(with_frozen_body(), *rows),
    "HSICX": lambda *rows: inv.HSICX(convolution(), "causal", progress=False).fit(*rows),
    "HSICX, frozen": lambda *rows: inv.HSICX(frozen(convolution()), "causal", progress=False).fit(*rows),
}


@pytest.mark.parametrize("name", FITS)
def test_images_with_controls(name):
    fit, dark = FITS[name](*pictures()), torch.zeros(1, 1, 6, 6)
    predictions = fit.predict(torch.cat([dark, dark + 1, dark]), torch.tensor([0.0, 0.0, 1.0]))
    assert (predictions[1:] - predictions[0]).tolist() == pytest.approx([2, 3], abs=0.4)


class Reader(nn.Module):
    def __init__(self, recurrent):
        super().__init__()
        self.words, self.head = nn.Embedding(5, 3), nn.Linear(3, 1)
        self.recurrence = nn.GRU(3, 3, batch_first=True) if recurrent else None

    def forward(self, ids):
        vectors = self.words(ids)
        return self.head((vectors if self.recurrence is None else self.recurrence(vectors)[0]).mean(1))


@pytest.mark.parametrize("recurrent", [False, True])
def test_token_ids(recurrent):
    a, h, w, e = torch.randn(4, 500)
    ids = (2 + (a + h)[:, None] / 2 + torch.randn(500, 4) / 2).round().clamp(0, 4).long()
    fit = trainer(goal="causal").fit(Reader(recurrent), ids, ids.float().mean(1) + h / 2 + w + e / 5, a, w)
    low, high = fit.predict(torch.tensor([[1] * 4, [3] * 4]), torch.zeros(2))
    assert float(high - low) == pytest.approx(2, abs=0.45)


def test_a_recurrent_layer_is_differentiated_in_training_mode_without_dropout():
    layer, seen = nn.GRU(2, 2, 2, dropout=0.5).eval(), []
    with differentiable_recurrences([layer]):
        layer.register_forward_pre_hook(lambda module, _: seen.append((module.training, module.dropout)))
        layer(torch.ones(3, 2))
    assert seen == [(True, 0)] and (layer.training, layer.dropout) == (False, 0.5)


def test_a_frozen_encoder_runs_once_and_stays_as_it_was():
    (images, y, a, w), rows = pictures(), []
    network = nn.Sequential(frozen(nn.Sequential(convolution(), nn.BatchNorm1d(2))), nn.Linear(2, 1))
    network[0].register_forward_hook(lambda _, given, __: rows.append(len(given[0])))
    fit = trainer(goal="causal").fit(network, images, y - 3 * w, a)
    assert 600 <= sum(rows) < 620
    assert all(torch.equal(fit.params[f"0.{name}"], value) for name, value in network[0].state_dict().items())
    network.load_state_dict(fit.params)
    torch.testing.assert_close(network.eval()(images)[:, 0], fit.predict(images), atol=1e-3, rtol=0)
    effect = fit.average_effect(images, images + 1, alpha=0.01)
    assert effect.lower < 2 < effect.upper < 3


def test_effects_need_the_causal_goal():
    x, y, a = confounded_rows()
    effect = trainer(goal="causal").fit(nn.Linear(1, 1), x, y, a).effect(0.0, 1.0)
    np.testing.assert_allclose(effect, inv.HSICX("linear", "causal").fit(x, y, a).effect(0.0, 1.0), atol=0.01)
    with pytest.raises(ValueError, match='goal="causal"'):
        trainer().fit(nn.Linear(1, 1), x, y, a).effect(0.0, 1.0)


def test_instruments_that_want_gradients_are_refused():
    encoded, residual = nn.Linear(1, 1)(torch.randn(100, 1)), torch.randn(100)
    for call in (
        lambda: inv.HSICPenalty()(residual, encoded),
        lambda: trainer().fit(nn.Linear(1, 1), residual, residual, encoded),
    ):
        with pytest.raises(ValueError, match="detach"):
            call()


def tensors(n):
    return [torch.tensor(column).float() for column in confounded_rows(n)]


def test_a_small_loader_gives_the_fit_to_its_rows():
    rows, network = tensors(1000), nn.Linear(1, 1)
    fits = [trainer().fit(network, *given) for given in (rows, [DataLoader(TensorDataset(*rows), 64)])]
    torch.testing.assert_close(*(fit.predict(rows[0]) for fit in fits))


def test_a_large_loader_is_used_whole_and_must_be_shuffled(monkeypatch):
    monkeypatch.setattr("pyro_invariance.training.loaders.MOST_HELD_ROWS", 1024)
    rows = tensors(30_000)
    batches = list(zip(*(column.split(700) for column in rows), strict=True))
    fit, peer = trainer(goal="causal").fit(nn.Linear(1, 1), batches), inv.KClass().fit(*rows)
    assert fit.n_rows == 30_000
    torch.testing.assert_close(fit.predict(rows[0][:50]), peer.predict(rows[0][:50]), atol=0.06, rtol=0)
    with pytest.raises(ValueError, match="shuffle=True"):
        trainer().fit(nn.Linear(1, 1), [tuple(column[rows[2].argsort()] for column in rows)])
    with pytest.raises(ValueError, match="more than once"):
        trainer().fit(nn.Linear(1, 1), iter(batches))


def mlp():
    return nn.Sequential(nn.Linear(1, 12), nn.Tanh(), nn.Linear(12, 1))


def test_an_interrupted_fit_resumes_from_its_checkpoint(tmp_path):
    rows, network, steps, resumed = confounded_rows(800), mlp(), [], []
    whole = trainer(callbacks=[steps.append]).fit(network, *rows)
    assert [step.epoch for step in steps] == list(range(1, len(steps) + 1))
    assert (steps[0].stage, steps[-1].stage) == ("ordinary fit", "invariant fit")

    def stop(step):
        if step.stage == "invariant fit":
            assert 0 < step.loss() < rows[1].var()
            raise KeyboardInterrupt

    with pytest.warns(inv.NotConvergedWarning):
        trainer(callbacks=[stop], checkpoint=tmp_path / "run").fit(network, *rows)
    fit = trainer(callbacks=[resumed.append], checkpoint=tmp_path / "run").fit(mlp(), *rows)
    assert fit.status == whole.status and {step.stage for step in resumed} == {"invariant fit"}
    assert np.mean((fit.predict(rows[0]) - whole.predict(rows[0])) ** 2) < 0.01
    with pytest.raises(ValueError, match="other data"):
        trainer(checkpoint=tmp_path / "run").fit(network, rows[0], rows[1] + 1, rows[2])


def test_progress_does_not_flood_a_log(monkeypatch):
    monkeypatch.setattr("sys.stderr", log := io.StringIO())
    monkeypatch.setattr("pyro_invariance.report.progress.DELAY", 0)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    with warnings.catch_warnings(action="ignore"):
        inv.Trainer().fit(mlp(), *confounded_rows(3000))
    assert log.getvalue().count("epochs") <= 2
