"""Each objective stated again, in plain PyTorch on unpacked sequences."""

import torch
from torch.nn.functional import logsigmoid

from tests.support import plain


def cdpo(w, x, ref_w, ref_x):
    logit = 0.1 * ((w - ref_w).sum() - (x - ref_x).sum())
    return 0.8 * -logsigmoid(logit) + 0.2 * -logsigmoid(-logit)


def simpo(w, x, *_):
    return -logsigmoid(2.0 * (w.mean() - x.mean() - 0.5))


def slic(w, x, *_):
    return torch.clamp(1.0 - w.sum() + x.sum(), min=0) - 0.1 * w.sum()


def orpo(w, x, *_):
    odds_w, odds_x = (each.mean().exp() / (1 - each.mean().exp()) for each in (w, x))
    return -w.mean() - 0.1 * logsigmoid(torch.log(odds_w / odds_x))


def kto(folder, partner_of, weights=(1.0, 1.0)):
    """`partner_of` maps a row to the one whose answer it borrows, or is None for z = 0."""
    encode, reference = plain.encoder(folder), plain.load(folder)

    def ratio(model, prompt, answer):
        return (
            plain.token_logps(model, *encode(prompt, answer))
            - plain.token_logps(reference, *encode(prompt, answer)).detach()
        ).sum()

    def loss(model, rows):
        z = 0.0
        if partner_of:
            z = max(
                0.0,
                torch.stack([ratio(model, row["prompt"], partner_of(row)["completion"]) for row in rows]).mean().item(),
            )
        loss.baselines.append(z)
        ratios = [ratio(model, row["prompt"], row["completion"]) for row in rows]
        losses = [
            weights[0] * (1 - torch.sigmoid(0.1 * (r - z)))
            if row["label"]
            else weights[1] * (1 - torch.sigmoid(0.1 * (z - r)))
            for row, r in zip(rows, ratios, strict=True)
        ]
        return torch.stack(losses).mean()

    loss.baselines = []
    return loss


def with_value_head(model):
    model.value_head = torch.nn.Linear(model.config.hidden_size, 1)
    for parameter in model.value_head.parameters():
        torch.nn.init.zeros_(parameter)
    return model


def ppo(folder, reward_of):
    encode, reference = plain.encoder(folder), plain.load(folder)

    def loss(model, rows):
        log_ratios, values, advantages, returns = [], [], [], []
        for row in rows:
            ids, start = encode(row["prompt"], row["completion"])
            log_ratios.append(plain.token_logps(model, ids, start) - plain.token_logps(reference, ids, start).detach())
            values.append(
                model.value_head(model.model(torch.tensor([ids])).last_hidden_state[0, start - 1 : -1]).squeeze(1)
            )
            v, count = [*values[-1].tolist(), 0.0], len(values[-1])
            deltas = [reward_of(row) * (t == count - 1) + 0.99 * v[t + 1] - v[t] for t in range(count)]
            advantages += [sum((0.99 * 0.95) ** k * delta for k, delta in enumerate(deltas[t:])) for t in range(count)]
            returns += [reward_of(row) * 0.99 ** (count - 1 - t) for t in range(count)]
        log_ratio, a = torch.cat(log_ratios), torch.tensor(advantages)
        a = (a - a.mean()) / (a.var(correction=0) + 1e-8).sqrt()
        policy = -torch.min(a * log_ratio.exp(), a * log_ratio.exp().clamp(0.5, 1.5)).mean()
        kl = (log_ratio.exp() - 1 - log_ratio).mean()
        return policy + 0.01 * (torch.cat(values) - torch.tensor(returns)).square().mean() + 0.1 * kl

    return loss
