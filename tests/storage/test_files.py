import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from contract_cases import X
from sklearn.neighbors import KNeighborsRegressor
from stored_fits import FITS, TABLE, Own, new_scm
from torch import nn

import pyro_invariance as inv
from pyro_invariance.storage import files
from pyro_invariance.storage.classes import is_own, known_classes

TRAINED = ["layers", "own network", "classifier", "equation", "whole model"]


@pytest.mark.parametrize("name", FITS)
def test_files_of_the_first_version_open(name):
    folder, (_, network, ask) = Path(__file__).parent / "version1", FITS[name]
    fit = inv.load(folder / f"{name.replace(', ', '_').replace(' ', '_')}.inv", network and network())
    np.testing.assert_allclose(
        np.asarray(ask(fit), dtype=float)[-20:], np.load(folder / "answers.npz")[name], atol=1e-4
    )
    assert len(fit.summary()) > 100


@pytest.mark.parametrize("name", TRAINED)
def test_a_trained_fit_opens_whole_and_its_model_exports(name, tmp_path):
    make, network, ask = FITS[name]
    inv.save(fit := make(), tmp_path / "fit")
    loaded = inv.load(tmp_path / "fit", network and network())
    np.testing.assert_array_equal(ask(loaded), ask(fit))
    assert loaded.summary() == fit.summary() and [path.name for path in tmp_path.iterdir()] == ["fit"]
    if name != "whole model":
        rows = torch.randn(9, 1 if name == "equation" else 2)
        exported = torch.export.export(loaded.model, (rows[:5],), dynamic_shapes=({0: torch.export.Dim("n")},))
        torch.testing.assert_close(exported.module()(rows), fit.model(rows))
        other = make().model
        other.load_state_dict(fit.model.state_dict())
        torch.testing.assert_close(other(rows), fit.model(rows))


def test_an_scm_gets_its_parameters_back(tmp_path):
    scm, other = new_scm(), new_scm()
    inv.Trainer(progress=False).fit_scm(scm, new_scm().sample(300, seed=0))
    inv.save(scm, tmp_path / "scm")
    assert inv.load(tmp_path / "scm", other) is other
    assert torch.equal(other.sample(9, seed=0)["Y"], scm.sample(9, seed=0)["Y"])
    with pytest.raises(ValueError, match="differs"):
        inv.load(tmp_path / "scm", inv.SCM(inv.zoo.underidentified_linear))


@pytest.fixture
def path(tmp_path):
    inv.save(FITS["own network"][0](), tmp_path / "fit")
    return tmp_path / "fit"


def rewritten(path, **changes):
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata() | changes
    tensors = safetensors.torch.load(path.read_bytes())
    metadata["sha256"] = files._digest(metadata["structure"], tensors)
    path.write_bytes(safetensors.torch.save(tensors, metadata))
    return path


def test_damaged_newer_and_foreign_files(path):
    content = path.read_bytes()
    for damaged in (content[:-9], content[:-1] + bytes([content[-1] ^ 1]), b"", pickle.dumps([1])):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            inv.load(path, Own())
    path.write_bytes(content)
    with pytest.raises(ValueError, match="'Fraction', which this release does not have"):
        inv.load(rewritten(path, structure=json.dumps(["object", "Fraction", {}])))
    with pytest.raises(ValueError, match="newer format 2"):
        inv.load(rewritten(path, version="2"))


def test_what_a_file_cannot_hold_is_named(path):
    with pytest.raises(ValueError, match=r"network=Own"):
        inv.load(path)
    with pytest.raises(ValueError, match="does not match"):
        inv.load(path, nn.Linear(2, 1))
    before, learner = path.read_bytes(), inv.ControlFunction(KNeighborsRegressor(100))
    with pytest.raises(ValueError, match="KNeighborsRegressor"):
        inv.save(learner.fit(TABLE[X], TABLE["confounded"], TABLE[["a", "site"]], TABLE["w"]), path)
    assert path.read_bytes() == before


def test_a_function_is_passed_again(tmp_path):
    def phi(rows):
        return torch.cat([rows, rows**2], 1)

    inv.save(model := inv.HSICX(phi, weight=1).fit(TABLE[X], TABLE["confounded"], TABLE["a"]), tmp_path / "fit")
    np.testing.assert_array_equal(inv.load(tmp_path / "fit", phi).predict(TABLE[X]), model.predict(TABLE[X]))


def test_class_names_are_unique():
    source = "\n".join(path.read_text() for path in Path(inv.__file__).parent.rglob("*.py"))
    for name, kind in known_classes().items():
        assert (
            not is_own(kind)
            or name.startswith("_")
            or source.count(f"\nclass {name}(") + source.count(f"\nclass {name}:") == 1
        )
