"""JAX's splash attention, as a function of PyTorch's arrays."""

from dataclasses import dataclass
from typing import Any

from torchtpu._kernels.blocks import BLOCK
from torchtpu._kernels.lowering import import_jax


@dataclass(frozen=True)
class Splash:
    causal: bool
    scale: float
    hides_keys: bool

    def __call__(self, _for_tpu: bool, q: Any, k: Any, v: Any, visible: Any, *backward: Any) -> Any:
        """`visible` is over (batch, query, key), and may have sizes of 1. The rest is as in `attention.py`."""
        jax = import_jax()
        # A fully masked row would give NaN. So it is unmasked, and its output and gradient are set to 0.
        is_blank = ~visible.any(-1, keepdims=True)
        visible = jax.numpy.broadcast_to(visible | is_blank, (len(q), *visible.shape[1:]))
        if backward:
            backward = (*backward[:2], jax.numpy.where(is_blank[:, None], 0, backward[2]))
        arrays = (self._scaled(q), k, v, visible, *backward)
        if visible.shape[1] == 1:
            first, *rest = jax.vmap(self._one_sample)(*arrays)
        else:
            first, *rest = jax.lax.map(lambda sample: self._one_sample(*sample), arrays)
        return self._scaled(first) if backward else jax.numpy.where(is_blank[:, None], 0, first), *rest

    def _scaled(self, x: Any) -> Any:
        return (x.astype("float32") * self.scale).astype(x.dtype)

    def _one_sample(self, q: Any, k: Any, v: Any, visible: Any, *backward: Any) -> Any:
        from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as kernels
        from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_mask as masks

        mask, segments, shape = visible[None], None, (q.shape[1], k.shape[1])
        if len(visible) == 1:
            mask = masks.MultiHeadMask([masks.CausalMask(shape) if self.causal else masks.FullMask(shape)] * len(q))
            if self.hides_keys:
                segments = kernels.SegmentIds(import_jax().numpy.ones(shape[0], "int32"), visible[0].astype("int32"))
        sizes = kernels.BlockSizes(*[BLOCK] * (8 if backward else 3))  # type: ignore[arg-type]
        made = kernels.make_splash_mha_single_device(mask, block_sizes=sizes, save_residuals=True)
        if not backward:
            # JAX 0.10 has made a tracer of this flag, and would branch on it, only to name a scope.
            made.fwd_mask_info = made.fwd_mask_info._replace(is_dynamic_mask=None)
            output, (logsumexp,) = made(q, k, v, segments)
            return output, logsumexp

        def flat(info: Any) -> Any:
            parts = info.partial_mask_blocks
            return info if parts is None else info._replace(partial_mask_blocks=parts.reshape(-1, *parts.shape[-2:]))

        # The public way, jax.vjp, would run the forward pass again.
        output, logsumexp, grad = backward
        kept = (q, k, v, segments, None, output, logsumexp, flat(made.dq_mask_info), flat(made.dkv_mask_info))
        return kernels._splash_attention_bwd(**made.kwargs, res=kept, do=grad)[3:6]
