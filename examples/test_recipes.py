"""Runs the code of each page in docs/recipes, and checks its results: `pytest examples`."""

import re
from pathlib import Path

import pytest
import torch
import transformers

PAGES = Path(__file__).parents[1] / "docs" / "recipes"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """From a page's name to the variables that its code leaves."""

    def run(name):
        blocks = re.findall(r"```python\n(.*?)```", (PAGES / f"{name}.md").read_text(), re.DOTALL)
        variables = {"__name__": __name__}
        exec(compile("\n".join(blocks), f"{name}.md", "exec"), variables)
        return variables

    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    return run


def test_hugging_face(run):
    page = run("hugging-face")
    clear, vague = page["result"].std[:, 1]
    assert page["result"].mean[0, 1] > 0.99
    assert 0 < clear < vague
    assert page["doubt"].mean[:2].argmax(1).tolist() == [1, 0]
    assert len(set(page["answers"])) > 1
    saved = transformers.pipeline("text-classification", "saved")
    assert saved("A wonderful film.")[0]["label"] == "POSITIVE"


def test_monai(run):
    page = run("monai")
    assert page["mean"].shape == page["std"].shape == (1, 3, 48, 48, 40)
    torch.testing.assert_close(page["mean"].sum(1), torch.ones(1, 48, 48, 40))
    assert page["information"].min() > 0


def test_forecasting(run):
    page = run("forecasting")
    truth = page["future"][page["test"]]
    assert (page["result"].mean - truth).square().mean() < truth.var() / 2
    assert page["coverage"] > 0.7


def test_active_learning(run):
    page = run("active-learning")
    assert len(set(page["labelled"])) == 120
    assert page["accuracy"] > 0.88


def test_lightning(run):
    page = run("lightning")
    is_right = page["mean"].argmax(1) == page["data"].tensors[1]
    assert is_right.float().mean() > 0.9
    assert page["information"][~is_right].mean() > page["information"][is_right].mean()


@torch.no_grad()
def test_deployment(run):
    page = run("deployment")
    model = page["model"].train()
    draws = torch.stack([model(page["x"]).softmax(-1) for _ in range(1000)])
    results = [(page["mean"], page["std"]), page["exported"], page["compiled"], page["quantised"]]
    for mean, std, *_ in results:
        assert (torch.as_tensor(mean) - draws.mean(0)).abs().max() < 0.005
        assert float(std.mean()) == pytest.approx(float(draws.std(0).mean()), rel=0.1)
