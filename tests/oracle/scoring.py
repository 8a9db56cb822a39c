"""Log-probabilities from a transformers model."""

import statistics

import torch


def score(model: torch.nn.Module, tokens: list[int]) -> list[float]:
    """The log-probability of each token after the first."""
    ids = torch.tensor([tokens], device=model.device)
    with torch.no_grad():
        logprobs = model(input_ids=ids, use_cache=False).logits[0, :-1].log_softmax(-1)
    return list(logprobs.gather(1, ids[0, 1:, None])[:, 0].tolist())


def mean_difference(found: list[float], expected: list[float]) -> float:
    return statistics.fmean(abs(a - b) for a, b in zip(found, expected, strict=True))
