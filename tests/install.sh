#!/usr/bin/env bash
# Installs the committed tree into fresh environments, from a wheel and from a git URL, and trains outside the checkout.
# Then it runs the everyday tests on the installed wheel.
set -euo pipefail
checkout=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"

cat > train.py <<'PY'
import torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1)).to("tpu")
optimizer = torch.optim.AdamW(model.parameters(), 0.05)
x = torch.randn(64, 4, device="tpu")
losses = []
for _ in range(50):
    loss = torch.nn.functional.mse_loss(model(x), x.sum(1, keepdim=True))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
assert losses[-1] < losses[0] / 10 and not torch.tpu.stats()["fallbacks"], losses
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f} with {torch.tpu.__file__}")
PY

"${PYTHON:-python3}" -m venv from-git
# Given a commit, pip keeps the wheel that it builds, which spares a second build.
from-git/bin/pip install --quiet --cache-dir cache "git+file://$checkout@$(git -C "$checkout" rev-parse HEAD)"
from-git/bin/python train.py
rm -rf from-git

"${PYTHON:-python3}" -m venv from-wheel
from-wheel/bin/pip install --quiet "$(find cache -name 'torchtpu-*.whl')"
from-wheel/bin/python train.py
from-wheel/bin/pip install --quiet -r "$checkout/requirements-dev.txt"
cd "$checkout"
PATH="$folder/from-wheel/bin:$PATH" pytest -n 2 --dist worksteal -m "not long"
