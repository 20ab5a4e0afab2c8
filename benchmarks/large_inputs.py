"""A loader of ten million rows; and a pretrained text encoder with a learnt head, which needs ``transformers``."""

import resource
import time
import warnings

import numpy as np
import torch
from timing import duration, header, options, row
from torch import nn

import pyro_invariance as inv

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
VERDICTS = ["terrible", "bad", "poor", "mediocre", "decent", "good", "great", "outstanding"]
THINGS = ["film", "hotel", "meal", "book", "phone", "concert", "flight", "course", "garden", "museum"]
OPENINGS = ["I thought the", "Honestly, the", "My sister said the", "All in all the", "Last week the"]


class Batches:
    def __init__(self, n):
        self.n = n

    def __iter__(self):
        generator = torch.Generator().manual_seed(0)
        for _ in range(self.n // 5000):
            a, h, e, u = torch.randn(4, 5000, generator=generator)
            yield (x := a + h + e), 2 * x + 2 * h + u, a


def loader():
    header("rows of a loader", "time", "peak memory", "slope (true 2)")
    for n in (100_000, 1_000_000, 10_000_000):
        start = time.perf_counter()
        fit = inv.Trainer(goal="causal", progress=False).fit(nn.Linear(1, 1), Batches(n))
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        row(
            f"{n:,}",
            duration(time.perf_counter() - start),
            f"{memory:.0f} MB",
            f"{np.diff(fit.predict([0.0, 1.0]))[0]:.4f}",
        )


class Reader(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder, self.head = encoder.requires_grad_(False), nn.Linear(384, 1)

    def forward(self, ids):
        mask = (ids != 0).unsqueeze(-1)
        vectors = self.encoder(input_ids=ids, attention_mask=mask.squeeze(-1)).last_hidden_state
        return self.head((vectors * mask).sum(1) / mask.sum(1))


def encoder():
    """A hidden cause raises both a review's verdict and the response."""
    from transformers import AutoModel, AutoTokenizer

    rng, tokenizer = np.random.default_rng(1), AutoTokenizer.from_pretrained(ENCODER)
    a, h, e, u = rng.normal(size=(4, 12_000))
    level = (3.5 + 1.2 * a + h + e / 2).round().clip(0, 7).astype(int)
    texts = [f"{rng.choice(OPENINGS)} {rng.choice(THINGS)} was {VERDICTS[k]}." for k in level]
    ids, causal = tokenizer(texts, padding=True, return_tensors="pt")["input_ids"], np.sin(level / 2) + level / 4
    network, y = Reader(AutoModel.from_pretrained(ENCODER)), causal + 2 * h + u / 2
    header("10,000 texts", "causal error", "status")
    for name, settings in {"least squares": {"weight": 0}, '`Trainer(goal="causal")`': {"goal": "causal"}}.items():
        fit = inv.Trainer(progress=False, **settings).fit(network, ids[:10_000], y[:10_000], a[:10_000])
        row(name, f"{np.mean((fit.predict(ids[10_000:]).numpy() - causal[10_000:]) ** 2):.3f}", fit.status)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    only = options(__doc__, only="loader or encoder").only
    for part in (loader, encoder):
        if only in part.__name__:
            part()
