"""One job file, run on each backend by changing one line."""

import subprocess
import sys
from pathlib import Path

import karush as ks

JOB = """
backend = "{backend}"

[data]
train = '{train}'
target = "income"

[model]
kind = "constrained"
model = "network"
positive = ">50K"
subject_to = ["recall(by='sex') >= recall() - 0.05"]
"""

train = Path(__file__).resolve().parents[1] / "data" / "adult-test.csv.gz"
errors = {}
for backend in ks.available("backend"):
    Path(f"{backend}.toml").write_text(JOB.format(backend=backend, train=train))
    subprocess.run([sys.executable, "-m", "karush", "fit", f"{backend}.toml"], check=True)
    errors[backend] = ks.load(f"{backend}.karush").verdict_.objective
print(errors)
