"""Classifies photographs with a pretrained network, and says how sure it is.

python examples/classify.py [PHOTO ...]

Without arguments it uses photographs that come with scikit-image. The first run downloads 10 MB of
weights from huggingface.co.
"""

import sys

import skimage.data
import timm
import torch
from PIL import Image, ImageOps
from torch import nn

import mcdrop
from mcdrop.baseline import BatchedHead, milliseconds

SAMPLES = 100
P = 0.2  # the dropout that this network was trained with


def load_photos(paths):
    if paths:
        return {path: ImageOps.exif_transpose(Image.open(path)).convert("RGB") for path in paths}
    names = ["chelsea", "coffee", "rocket", "astronaut", "clock", "brick"]
    return {name: Image.fromarray(getattr(skimage.data, name)()).convert("RGB") for name in names}


@torch.no_grad()
def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        photos = load_photos(sys.argv[1:])
    except OSError as error:
        sys.exit(f"cannot read a photograph: {error}")
    model = timm.create_model("mobilenetv3_small_100.lamb_in1k", pretrained=True).to(device).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images = torch.stack([prepare(photo) for photo in photos.values()]).to(device)

    linear = model.classifier
    model.classifier = mcdrop.FusedMCHead(linear, output="softmax", samples=SAMPLES, p=P)
    result = mcdrop.predict(model, images, seed=0)

    labels = timm.data.ImageNetInfo()
    width = max(map(len, ["photo", *photos]))
    headings = "".join(f"{name:>13}" for name in ("E", "σ", "optimistic", "pessimistic"))
    print(f"{'photo':{width}}  {'top class':20}{headings}")
    for row, name in enumerate(photos):
        top = int(result.mean[row].argmax())
        label = labels.index_to_description(top).split(",")[0]
        scores = "".join(f"{field[row, top]:13.3f}" for field in result[:4])
        print(f"{name:{width}}  {label:20}{scores}")

    features = model.forward_head(model.forward_features(images), pre_logits=True)
    batched = BatchedHead(nn.Sequential(nn.Dropout(P), linear), "softmax", SAMPLES)
    ours, theirs = milliseconds(model.classifier.predict, features), milliseconds(batched, features)
    print(
        f"\nThe head, {SAMPLES} samples on {device}: mcdrop {ours:.2f} ms, "
        f"batched PyTorch {theirs:.2f} ms ({theirs / ours:.1f}×)"
    )


if __name__ == "__main__":
    main()
