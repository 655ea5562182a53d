"""Runs the scheduler's steps. A pass of the model, its writes to the cache and its sampling are one launch."""

import random
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import set_forward_context
from vllm.v1.outputs import LogprobsTensors, ModelRunnerOutput

from torchtpu import _C
from torchtpu._kernels.paged import Paging
from torchtpu.integrations.vllm import batches, sampling
from torchtpu.integrations.vllm.batches import Piece, Request, Shape


@dataclass
class _Outcome:
    pieces: list[Piece]
    settings: Tensor
    tokens: Tensor
    logits: Tensor


class _Pass(torch.nn.Module):
    def __init__(self, model: Any, config: Any) -> None:
        super().__init__()
        self.model, self._config = model, config
        self._sample = _C.Graph(lambda tensors: [sampling.sample(*tensors)])

    def forward(self, settings: Tensor, ids: Tensor, lasts: Tensor, *rest: Tensor) -> list[Tensor]:
        paging = Paging(*rest)
        # Dynamo would specialize on numbers that differ by rank, and the ranks' programs would then differ.
        with set_forward_context(paging, self._config), torch.compiler.set_stance("force_eager"):
            hidden = self.model(input_ids=ids.long(), positions=paging.positions.long())
        logits = self.model.compute_logits(hidden[lasts]).float()
        (tokens,) = self._sample.run([logits, settings]) or [sampling.sample(logits, settings)]
        return [tokens, logits]


class _Traced(torch.nn.Module):
    """Traces a module once for each shape. One that reads on the host cannot be, and is recorded op by op."""

    def __init__(self, inner: torch.nn.Module) -> None:
        super().__init__()
        self.inner, self._graph = inner, _C.Graph(self._replay)
        # Each place once: layers share modules, and modules share weights.
        self._state = {
            name: x
            for prefix, part in inner.named_modules()
            for name, x in (*part.named_parameters(prefix, False), *part.named_buffers(prefix, False))
        }

    def _replay(self, tensors: list[Tensor]) -> list[Tensor]:
        state = dict(zip(self._state, tensors, strict=False))
        return torch.func.functional_call(self.inner, state, tuple(tensors[len(state) :]), tie_weights=False)

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        return self._graph.run([*self._state.values(), *inputs]) or self.inner(*inputs)


class Runner:
    def __init__(self, model: Any, config: Any, device: torch.device) -> None:
        """The model's attention layers hold their caches as buffers."""
        self._config, self._device, self._pass = config, device, _Traced(_Pass(model, config))
        limits = config.scheduler_config
        self.shapes = batches.shapes_for(limits.max_num_batched_tokens, limits.max_num_seqs, bool(_C.targets_tpu()))
        self._requests: dict[str, Request] = {}
        self._seeds = random.Random(config.model_config.seed)  # All ranks must draw alike.
        self._outcomes: list[_Outcome] = []

    @torch.no_grad()
    def run(self, pieces: list[Piece], shape: Shape) -> _Outcome:
        settings = [sampling.settings_of(x.request) if _is_last(x) else sampling.GREEDY for x in pieces]
        held = torch.tensor(settings + [sampling.GREEDY] * (shape.sequences - len(pieces)), dtype=torch.float32)
        sizes = self._config.cache_config.block_size, self._config.model_config.max_model_len
        ids, lasts, paging = batches.lay_out(pieces, shape, *sizes)
        tokens, logits = self._pass(*(x.to(self._device) for x in (held, ids, lasts, *paging)))
        _C.flush()
        return _Outcome(pieces, held, tokens, logits)

    def _update(self, step: Any) -> None:
        for name in step.finished_req_ids:
            self._requests.pop(name, None)
        for new in step.scheduled_new_reqs:
            params, prompt = new.sampling_params, new.prompt_token_ids
            # A request that comes back after a preemption goes on with its stream.
            known = self._requests.get(new.req_id) if new.prefill_token_ids else None
            seed = self._seeds.random() if params.seed is None else str(params.seed)
            self._requests[new.req_id] = Request(
                list(new.prefill_token_ids or prompt),
                len(prompt),
                list(new.block_ids[0]),
                new.num_computed_tokens,
                params,
                known.draws if known else random.Random(seed),
            )
        old = step.scheduled_cached_reqs
        for name, pages, computed in zip(old.req_ids, old.new_block_ids, old.num_computed_tokens, strict=True):
            request = self._requests[name]
            request.pages = ([] if name in old.resumed_req_ids else request.pages) + (pages[0] if pages else [])
            request.computed, request.tokens = computed, old.all_token_ids.get(name, request.tokens)

    def launch(self, step: Any) -> None:
        self._update(step)
        requests = ((name, self._requests[name], count) for name, count in step.num_scheduled_tokens.items())
        pieces = [Piece(name, x, x.computed, x.computed + count) for name, x, count in requests]
        for batch in batches.split(pieces, self.shapes[-1]):
            self._outcomes.append(self.run(batch, next(shape for shape in self.shapes if shape.holds(batch))))

    def collect(self, grammars: dict[str, Any]) -> Any:
        sampled: dict[str, list[int]] = {}
        rows: dict[str, Tensor] = {}
        outcomes, self._outcomes = self._outcomes, []
        for outcome in outcomes:
            tokens = outcome.tokens.tolist()
            for row, piece in enumerate(outcome.pieces):
                name, request, sampled[piece.name] = piece.name, piece.request, []
                if not _is_last(piece):
                    continue
                is_adjusted = name in grammars or sampling.needs_host(request)
                if is_adjusted or request.params.logprobs is not None:
                    outcome.logits = outcome.logits.cpu()
                if is_adjusted:
                    logits = sampling.adjust(outcome.logits[row], request, grammars.get(name))
                    tokens[row] = int(sampling.sample(logits[None], outcome.settings[row, None]))
                if request.params.logprobs is not None:
                    rows[name] = outcome.logits[row]
                sampled[name].append(tokens[row])
        for name, new in sampled.items():
            self._requests[name].tokens += new
        places = {name: place for place, name in enumerate(sampled)}
        return ModelRunnerOutput(list(sampled), places, list(sampled.values()), self._logprobs(sampled, rows))

    def _logprobs(self, sampled: dict[str, list[int]], rows: dict[str, Tensor]) -> Any:
        if not rows:
            return None
        count = max(self._requests[name].params.logprobs for name in rows)
        table = LogprobsTensors.empty_cpu(len(sampled), count + 1)
        for place, (name, new) in enumerate(sampled.items()):
            if name in rows:
                logprobs = rows[name].log_softmax(0)
                table.logprob_token_ids[place] = ids = torch.cat([torch.tensor(new), logprobs.topk(count).indices])
                table.logprobs[place] = logprobs[ids]
                table.selected_token_ranks[place] = (logprobs >= logprobs[new]).sum()
        return table.tolists()


def _is_last(piece: Piece) -> bool:
    return piece.end == len(piece.request.tokens)
