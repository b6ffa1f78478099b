"""What the kernels must compute, in float64, with no paging and no tricks."""

import torch


def rotate(x, positions, rotary):
    """x is [token, ..., D]."""
    if rotary is None:
        return x
    cos, sin = rotary.double()[positions].unbind(1)
    turn = torch.complex(cos, sin).view(len(x), *[1] * (x.ndim - 2), -1)
    turned = torch.complex(*x.chunk(2, -1)) * turn
    return torch.cat((turned.real, turned.imag), -1)


def attention(q, k, v, scale, window):
    """The last len(q) tokens of one sequence. q is [query, H, G, D]; k and v are [key, H, D]."""
    keys = torch.arange(len(k), device=k.device)
    distance = keys[-len(q) :, None] - keys
    scores = torch.einsum("qhgd,khd->hgqk", q, k) * scale
    scores.masked_fill_((distance < 0) | (distance >= (window or len(k))), -torch.inf)
    return torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), v).flatten(1)


def probabilities(logits, temperature, top_k, top_p, min_p):
    """The distribution of one row's sample."""
    p = (logits.double() / temperature).softmax(0)
    p[p < min_p * p.max()] = 0
    p[p < p.topk(top_k).values[-1]] = 0
    ranked = (p / p.sum()).sort(descending=True).values
    kept = int((ranked.cumsum(0) - ranked < top_p).sum())
    p[p < p.topk(kept).values[-1]] = 0
    return p / p.sum()
