"""A plain Helion kernel. On tpu tensors it goes through Pallas."""

import helion
import helion.language as hl
import torch


@helion.kernel  # type: ignore[untyped-decorator]
def scaled_softmax(x: torch.Tensor, scale: float) -> torch.Tensor:
    result = torch.empty_like(x)
    for rows in hl.tile(x.size(0)):
        result[rows, :] = torch.softmax(x[rows, :] * scale, dim=1)
    return result


def main() -> None:
    x = torch.randn(256, 512)
    torch.testing.assert_close(scaled_softmax(x.to("tpu"), 0.5).cpu(), (x * 0.5).softmax(1))
    print("The softmax matches PyTorch's.")


if __name__ == "__main__":
    main()
