import re
import subprocess
import sys
from pathlib import Path

MANUAL = Path(__file__).parents[2] / "docs" / "library.md"

AFTERWARDS = """
import sys

assert validation_loss < 0.2, validation_loss
adamw = optim.AdamW(model)
loss = optim.accumulate_gradients(summed_loss, [batch], len(batch))
assert optim.guarded_step(adamw, optim.LossScaler(), loss=loss, clip_value=1).applied
adamw.load_state_dict(adamw.state_dict())
assert optim.load_optimizer(optimizer, "optimizer.safetensors") == 5
print(sorted(sys.modules.keys() & {"torch._dynamo", "torch.distributed.tensor", "sympy"}))
"""


def test_the_manuals_loop_learns_and_imports_nothing_slow(tmp_path):
    section = MANUAL.read_text("utf-8").split("## Optimisation")[1]
    example = re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]
    result = subprocess.run(
        [sys.executable, "-c", example + AFTERWARDS], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.strip() == "[]"
