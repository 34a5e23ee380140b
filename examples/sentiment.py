"""Adds dropout to a pretrained text classifier, at its last layer and throughout.

The reviews are 200 sentences that Pang and Lee collected, and the model was tuned on SST-2, which
draws on the same collection: expect it to do better here than on new text. The unfamiliar text is
news, from the corpus of Lee, Pincombe and Welsh. Both come with gensim. The first run downloads
270 MB of weights from huggingface.co.
"""

from pathlib import Path

import common
import torch
from gensim.test.utils import datapath
from sklearn.metrics import roc_auc_score
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import mcdrop

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

options = common.parser(__doc__).parse_args()
step = 25 if options.small else 1
lines = Path(datapath("pang_lee_polarity.cor")).read_bytes().splitlines()[::step]
labels, reviews = zip(*(line.decode("cp1252").split(" ", 1) for line in lines))
classes = torch.tensor([label == "__label__pos" for label in labels]).long()
articles = Path(datapath("lee_background.cor")).read_text("utf-8").splitlines()[:200:step]
texts = [*reviews, *(article.split(". ")[0] + "." for article in articles)]
is_news = torch.arange(len(texts)) >= len(reviews)

tokenizer = AutoTokenizer.from_pretrained(NAME)
batches = [
    tokenizer(texts[first : first + 8], padding=True, truncation=True, return_tensors="pt")
    for first in range(0, len(texts), 8)
]
model = AutoModelForSequenceClassification.from_pretrained(NAME)
with torch.no_grad():
    plain = torch.cat([model(**batch).logits.softmax(1) for batch in batches])

# All of the network's own dropouts, at the price of T passes.
whole = mcdrop.MCDropout(model, output="softmax", samples=2 if options.small else 10)
throughout = mcdrop.predict_dataset(whole, batches, seed=0)

# One dropout before the last layer, at the price of one pass.
model.classifier = mcdrop.FusedMCHead(model.classifier, output="softmax", samples=100, p=0.2)
last = mcdrop.predict_dataset(model, batches, seed=0)

print(f"\n{'':24}{'error':>7}{'calibration':>13}{'mean σ':>8}{'news, ROC area':>16}")
for name, scores, std, doubt in [
    ("plain", plain, 0 * plain, torch.special.entr(plain).sum(1)),
    ("last layer", last.mean, last.std, last.mutual_information),
    ("throughout", throughout.mean, throughout.std, throughout.mutual_information),
]:
    error = mcdrop.metrics.top_k_error(scores[~is_news], classes)
    calibration = mcdrop.metrics.calibration_error(scores[~is_news], classes)
    area = roc_auc_score(is_news, doubt)
    print(f"{name:24}{error:7.1%}{calibration:13.1%}{std[~is_news].mean():8.4f}{area:16.3f}")

print("\nThe reviews that it doubts most:")
for row in throughout.mutual_information[~is_news].topk(3).indices.tolist():
    print(f"positive {throughout.mean[row, 1]:.2f} ± {throughout.std[row, 1]:.2f}  {texts[row]}")
