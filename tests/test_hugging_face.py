"""A wrapper where transformers expects its own model."""

import copy
import inspect
import io

import pytest
import torch
import transformers
from spread import Base, assert_like, bert, chain, loop
from torch import nn
from truth import assert_same

import mcdrop
from mcdrop import FusedMCHead, MCDropout

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory")


def examples(**labels):
    rows = torch.randint(1, 30, (6, 5)).tolist()
    return [
        {"input_ids": ids, "attention_mask": [1] * 4 + [0], "id": "a", **labels} for ids in rows
    ]


def trainer(model, folder, data=None):
    arguments = transformers.TrainingArguments(folder, use_cpu=True, max_steps=2, disable_tqdm=True)
    return transformers.Trainer(model, arguments, train_dataset=data)


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = bert()

    def forward(self, input_ids, attention_mask, labels=None):
        return self.inner(input_ids, attention_mask, labels=labels)


@pytest.mark.parametrize("build", [bert, chain, Plain])
def test_a_wrapper_has_its_modules_signature(build):
    wrapper = MCDropout(module := build(), output="softmax")
    assert inspect.signature(wrapper.forward) == inspect.signature(module.forward)
    module.forward = lambda first, *, second=2: first
    assert str(inspect.signature(wrapper.forward)) == "(first, *, second=2)"


def test_an_argument_called_x_keeps_its_place():
    class Timed(Base):
        def forward(self, t=0.0, x=None):
            return self.fc(self.drop(x)) + t

    wrapper, x = MCDropout(module := Timed().eval(), output="identity", p=0), torch.ones(2, 8)
    torch.testing.assert_close(wrapper(x=x), module(x=x))
    torch.testing.assert_close(wrapper.predict(1.0, x=x).mean, module(1.0, x=x))


@pytest.mark.parametrize(
    ("build", "labels"),
    [
        (bert, {"labels": 1}),
        (Plain, {"labels": 1}),
        (
            lambda: bert(transformers.BertForQuestionAnswering),
            {"start_positions": 1, "end_positions": 2},
        ),
    ],
)
def test_a_trainer_predicts_as_it_did_unwrapped(build, labels, tmp_path):
    model, data = build(), examples(**labels)
    output = "identity" if "labels" in labels else {"start_logits": "identity"}
    expected = trainer(model, tmp_path).predict(data)
    got = trainer(MCDropout(model, output=output, p=0), tmp_path).predict(data)
    torch.testing.assert_close(got[:2], expected[:2], rtol=1e-4, atol=1e-4)
    assert got.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], rel=1e-4)


def test_a_trainers_loader_gives_the_uncertainty(tmp_path):
    model, data = bert(), examples(labels=1)
    wrapper = MCDropout(model, output="softmax", samples=500)
    loader = trainer(wrapper, tmp_path).get_test_dataloader(data)
    [batch] = loader
    expected = loop(model, lambda m: m(**batch).logits.softmax(-1))
    assert_like(mcdrop.predict_dataset(wrapper, loader, progress=False), expected)


@pytest.mark.parametrize("is_whole", [True, False])
def test_a_trainer_trains_and_saves_a_plain_model(is_whole, tmp_path):
    plain, data = bert(), examples(labels=1)
    model = copy.deepcopy(plain)
    if is_whole:
        model = MCDropout(model, output="softmax")
    else:
        model.classifier = FusedMCHead(model.classifier, output="softmax", p=0.1)
    trainer(plain, tmp_path, data).train()
    own = trainer(model, tmp_path, data)
    own.train()
    own.save_model(tmp_path / "saved")
    loaded = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "saved")
    assert loaded.config.architectures == ["BertForSequenceClassification"]
    assert_same(loaded.state_dict(), plain.state_dict())


def test_a_pipeline_gives_the_uncertainty():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad"]
    tokenizer = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)})
    model, texts = bert(), ["good", "bad bad good"]
    wrapper = MCDropout(model, output="softmax", samples=500)
    pipe = transformers.pipeline("text-classification", wrapper, tokenizer=tokenizer, device="cpu")
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    expected = loop(model, lambda m: m(**batch).logits.softmax(-1))
    assert_like(mcdrop.predict(pipe, texts, batch_size=2), expected)
    with pytest.raises(RuntimeError, match="one batch at a time"):
        mcdrop.predict(pipe, texts)


def test_a_wrapped_model_is_still_a_wrapper_when_it_is_copied():
    wrapper, ids, file = MCDropout(bert(), output="softmax"), torch.ones(2, 3).long(), io.BytesIO()
    torch.save(wrapper, file)
    file.seek(0)
    for other in (torch.load(file, weights_only=False), copy.deepcopy(wrapper), copy.copy(wrapper)):
        assert type(other) is MCDropout
        assert repr(other).startswith("MCDropout(")
        assert_same(other.predict(ids, seed=1), wrapper.predict(ids, seed=1))


def test_the_error_points_to_a_dropout_just_outside_the_head():
    sizes = dict(vocab_size=30, dim=16, hidden_dim=16, n_layers=1, n_heads=2)
    model = transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig(**sizes))
    with pytest.raises(ValueError, match=r"no active dropout.*'dropout'.*p=0\.2 "):
        FusedMCHead(model.classifier, output="softmax")
    model.classifier.register_forward_hook(lambda *_: None)  # so that only a call can tell
    model.classifier = FusedMCHead(model.classifier, output="softmax")
    with pytest.raises(ValueError, match=r"no active dropout.*'dropout'.*p=0\.2 "):
        model.eval()(torch.ones(2, 3).long())
    as_a_key = dict.fromkeys([nn.Linear(2, 2)])
    with pytest.raises(ValueError, match=r"its last weight layer$"):
        FusedMCHead(*as_a_key, output="softmax")
