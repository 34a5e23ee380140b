"""Faster R-CNN with a sampled classification."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torchvision import ops
from torchvision.models import detection
from torchvision.models.detection import faster_rcnn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from truth import assert_same

import mcdrop

BOX_HEADS = {
    "two layers": lambda: faster_rcnn.TwoMLPHead(8 * 49, 32),
    "convolutional": lambda: faster_rcnn.FastRCNNConvFCHead((8, 7, 7), [8], [32]),
    "own dropout": lambda: nn.Sequential(
        nn.Flatten(), nn.Linear(8 * 49, 32), nn.ReLU(), nn.Dropout(0.4)
    ),
}


def build(box_head="two layers", kind=detection.FasterRCNN, **arguments):
    backbone = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU())
    backbone.out_channels = 8
    pool = ops.MultiScaleRoIAlign(["0"], 7, 2)
    if kind is detection.MaskRCNN:
        arguments |= {
            "mask_roi_pool": pool,
            "mask_predictor": detection.mask_rcnn.MaskRCNNPredictor(8, 8, 4),
            "mask_head": nn.Identity(),
        }
    model = kind(
        backbone,
        min_size=64,
        max_size=96,
        rpn_anchor_generator=AnchorGenerator(((16, 32),), ((1.0,),)),
        rpn_post_nms_top_n_test=20,
        box_roi_pool=pool,
        box_head=BOX_HEADS[box_head](),
        box_predictor=faster_rcnn.FastRCNNPredictor(32, 4),
        **arguments,
    )
    model.roi_heads.box_predictor.cls_score.weight.data *= 10
    return model.eval()


@pytest.fixture
def images():
    return [torch.rand(3, 64, 80), torch.rand(3, 70, 64)]


@torch.no_grad()
def detect(model, images):
    torch.manual_seed(1)
    return model(images)


@pytest.mark.parametrize("kind", [detection.FasterRCNN, detection.MaskRCNN])
@pytest.mark.parametrize("box_head", BOX_HEADS)
def test_without_dropout_it_is_the_detector(box_head, kind, images):
    model = build(box_head, kind, box_detections_per_img=9)
    expected, keys = detect(model, images), list(model.state_dict())
    got = detect(mcdrop.detection.adapt(model, p=0), images)
    assert model.roi_heads.sampler.fused
    assert list(model.state_dict()) == keys
    for one, wanted in zip(got, expected, strict=True):
        assert len(one["boxes"]) == 9
        assert not one.pop("std").any()
        assert_same(one.pop("mean"), one["scores"])
        torch.testing.assert_close(one, wanted)


@pytest.mark.parametrize("box_head", BOX_HEADS)
@pytest.mark.parametrize(("behavior", "sign"), [("optimistic", 1), ("pessimistic", -1)])
def test_the_behaviour_drives_scores_and_suppression(box_head, behavior, sign, images):
    model = build(box_head, box_nms_thresh=1.0, box_score_thresh=-9.0)
    candidates = detect(model, images)
    model.roi_heads.nms_thresh, model.roi_heads.score_thresh = 0.3, 0.05
    mcdrop.detection.adapt(model, behavior=behavior, samples=16)
    for one, plain in zip(detect(model, images), candidates):
        assert len(one["std"]) > 1
        assert (one["std"] > 0).all()
        torch.testing.assert_close(one["scores"], one["mean"] + sign * 2.5758293 * one["std"] / 4)
        assert (one["scores"].diff() <= 0).all()
        assert (one["scores"] > 0.05).all()
        assert (one["boxes"][:, None] == plain["boxes"]).all(-1).any(-1).all()
        rivals = (one["labels"][:, None] == one["labels"]).fill_diagonal_(False)
        assert (ops.box_iou(one["boxes"], one["boxes"])[rivals] <= 0.3 + 1e-6).all()


def test_training_is_unchanged(images):
    plain = build().train()
    adapted = mcdrop.detection.adapt(copy.deepcopy(plain))
    targets = [{"boxes": torch.tensor([[4.0, 4, 40, 40]]), "labels": torch.tensor([2])}] * 2
    losses = []
    for model in (plain, adapted):
        torch.manual_seed(1)
        losses.append(model(images, targets))
    assert_same(*losses)


def test_copies_and_a_new_predictor(images):
    model = mcdrop.detection.adapt(build(), samples=7)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same(detect(twin, images), detect(model, images))
        twin.roi_heads.box_predictor = faster_rcnn.FastRCNNPredictor(32, 2).eval()
        assert detect(twin, images)[0]["labels"].unique().tolist() == [1]
        assert twin.roi_heads.sampler.samples == 7


def test_a_hook_on_the_box_head_runs(images):
    model, seen = mcdrop.detection.adapt(build()), []
    expected = detect(model, images)
    model.roi_heads.box_head.register_forward_hook(lambda *call: seen.append(call[2].shape[1]))
    assert_same(detect(model, images), expected)
    assert seen == [32]


def test_no_proposals(images):
    for one in detect(mcdrop.detection.adapt(build(rpn_score_thresh=2.0)), images):
        assert one["boxes"].shape == (0, 4)
        assert one["std"].shape == (0,)


def test_bad_arguments_leave_the_detector_alone():
    with pytest.raises(TypeError, match="expected a Faster"):
        mcdrop.detection.adapt(nn.Linear(2, 2))
    model = build()
    heads = model.roi_heads
    with pytest.raises(ValueError, match="behavior"):
        mcdrop.detection.adapt(model, behavior="bold")
    assert model.roi_heads is heads
