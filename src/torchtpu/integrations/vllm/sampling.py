"""Draws tokens. Temperature, top-k, top-p and min-p are data in the model's program; the rest is on the host."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchtpu._decompositions.table import fori_loop
from torchtpu.integrations.vllm.batches import Request

GREEDY = (0.0, 0.0, 1.0, 0.0, 0.0)

_BITS = 30  # A float32 from 0 to 1 has no higher one set.


def settings_of(request: Request) -> tuple[float, ...]:
    """Each token takes one number from its request's own stream, so a seed gives the same text in any batch."""
    params = request.params
    return params.temperature, max(params.top_k, 0), params.top_p, params.min_p, request.draws.random()


def _loop(count: Tensor, body: Callable[..., list[Tensor]], state: list[Tensor], fixed: Sequence[Tensor]) -> Tensor:
    if not count.is_cpu:
        return fori_loop(count, body, state, fixed)[0]
    for i in torch.arange(int(count)):
        state = body(i, *state, *fixed)
    return state[0]


def _keep_largest(probs: Tensor, weights: Tensor, goal: Tensor, is_asked: Tensor) -> Tensor:
    """Keeps the fewest largest `probs` whose weights reach `goal`. A binary search on their bits avoids a sort."""

    def try_bit(i: Tensor, threshold: Tensor, bits: Tensor, weights: Tensor, goal: Tensor) -> list[Tensor]:
        higher = threshold | (torch.ones_like(threshold) << (_BITS - 1 - i).int())
        return [torch.where(torch.where(bits >= higher, weights, 0).sum(1, keepdim=True) >= goal, higher, threshold)]

    bits = probs.view(torch.int32)
    threshold = _loop(
        is_asked.any() * _BITS, try_bit, [torch.zeros_like(goal, dtype=torch.int32)], [bits, weights, goal]
    )
    return torch.where((bits >= threshold) | ~is_asked, probs, 0)


def _draw(_turn: Tensor, greedy: Tensor, logits: Tensor, settings: Tensor) -> list[Tensor]:
    temperature, top_k, top_p, min_p, uniform = settings[..., None].unbind(1)
    probs = ((logits - logits.amax(1, keepdim=True)) / torch.where(temperature > 0, temperature, 1)).exp()
    probs = torch.where(probs >= min_p, probs, 0)
    probs = _keep_largest(probs, torch.ones_like(probs), top_k, top_k > 0)
    probs = _keep_largest(probs, probs, top_p * probs.sum(1, keepdim=True), top_p < 1)
    sums = probs.cumsum(1)
    is_past = (sums >= uniform * sums[:, -1:]) & (probs > 0)
    # Sums are rounded in more than one order, so the very end may belong to no token.
    return [torch.where((temperature[:, 0] > 0) & is_past.any(1), is_past.int().argmax(1), greedy)]


def sample(logits: Tensor, settings: Tensor) -> Tensor:
    return _loop((settings[:, 0] > 0).any().long(), _draw, [logits.argmax(1)], [logits, settings])


def _banned(request: Request) -> list[int]:
    params, output = request.params, request.tokens[request.prompt_length :]
    words = params.bad_words_token_ids or ()
    banned = [word[-1] for word in words if len(word) == 1 or output[1 - len(word) :] == word[:-1]]
    return banned + list(params.all_stop_token_ids if len(output) < params.min_tokens else ())


def _has_penalty(params: Any) -> bool:
    return bool(params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1)


def needs_host(request: Request) -> bool:
    params = request.params
    return _has_penalty(params) or bool(params.logit_bias or params.allowed_token_ids or _banned(request))


def adjust(logits: Tensor, request: Request, grammar: Any) -> Tensor:
    """One row, on the host, in vLLM's order. `grammar` has a bit for each token that may come, or is None."""
    params, logits, vocabulary = request.params, logits.clone(), torch.arange(len(logits))
    if grammar is not None:
        logits[(torch.from_numpy(grammar)[vocabulary // 32] >> vocabulary % 32) & 1 == 0] = -torch.inf
    if params.allowed_token_ids:
        logits[~torch.isin(vocabulary, torch.tensor(params.allowed_token_ids))] = -torch.inf
    logits[_banned(request)] = -torch.inf
    for token, bias in (params.logit_bias or {}).items():
        logits[token] += bias
    if _has_penalty(params):
        tokens = torch.tensor(request.tokens)
        seen, counts = logits[tokens], tokens[request.prompt_length :].bincount(minlength=len(logits))
        logits[tokens] = torch.where(seen > 0, seen / params.repetition_penalty, seen * params.repetition_penalty)
        logits -= params.frequency_penalty * counts + params.presence_penalty * (counts > 0)
    return logits
